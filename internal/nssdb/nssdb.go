// Package nssdb writes the cert9.db of an NSS database, which is the only place
// where every build of Chromium on Linux looks for extra roots. It serves the
// guest agent, so it does without SQLite and a certificate parser.
package nssdb

import (
	"bytes"
	"crypto/md5"
	"crypto/sha1"
	"encoding/binary"
	"fmt"
	"slices"
	"strings"
)

// The PKCS #11 attributes that are set. Each is a column named after its number.
const (
	attrClass      = 0x0
	attrToken      = 0x1
	attrPrivate    = 0x2
	attrLabel      = 0x3
	attrValue      = 0x11
	attrCertType   = 0x80
	attrIssuer     = 0x81
	attrSerial     = 0x82
	attrSubject    = 0x101
	attrID         = 0x102
	attrModifiable = 0x170
	attrServerAuth = 0xce536358
	attrClientAuth = 0xce536359
	attrCodeSign   = 0xce53635a
	attrEmail      = 0xce53635b
	attrStepUp     = 0xce536360
	attrSHA1       = 0xce5363b4
	attrMD5        = 0xce5363b5
)

const (
	classCertificate = 1
	classTrust       = 0xce534353
	trustedDelegator = 0xce534352
	mustVerify       = 0xce534353
)

// columns lists every attribute that NSS may ask for, as older versions do not add those that they miss.
var columns = func() (list []uint32) {
	for _, span := range [][2]uint32{
		{0x0, 0x3}, {0x10, 0x12}, {0x80, 0x8b}, {0x90, 0x90}, {0x100, 0x10c}, {0x110, 0x111}, {0x120, 0x134}, {0x160, 0x166}, {0x170, 0x170},
		{0x180, 0x181}, {0x200, 0x202}, {0x210, 0x210}, {0x300, 0x302}, {0x400, 0x406}, {0x480, 0x482}, {0x500, 0x503},
		{0x40000211, 0x40000212}, {0x80000001, 0x80000001}, {0xce534351, 0xce534358}, {0xce534364, 0xce534369}, {0xce534373, 0xce534374},
		{0xce536351, 0xce536360}, {0xce5363b4, 0xce5363b5}, {0xd5a0db00, 0xd5a0db00},
	} {
		for attr := span[0]; attr <= span[1]; attr++ {
			list = append(list, attr)
		}
	}
	return list
}()

// Build returns a database that trusts roots, given as DER, to vouch for servers.
// It holds some 30 of them, the last ones first, and passes over what is malformed.
func Build(roots [][]byte) []byte {
	var rows [][]byte
	room := maxPage - pageSlack
	for _, der := range slices.Backward(roots) {
		serial, issuer, subject, ok := names(der)
		if !ok {
			continue
		}
		sum1, sum5 := sha1.Sum(der), md5.Sum(der) // NSS ties trust to a certificate by these
		row := func(id int, attrs map[uint32][]byte) []byte {
			attrs[attrToken], attrs[attrPrivate], attrs[attrModifiable] = []byte{1}, []byte{0}, []byte{1}
			attrs[attrIssuer], attrs[attrSerial], attrs[attrLabel] = issuer, serial, fmt.Appendf(nil, "Torpor %x", sum1[:4])
			values := []any{id}
			for _, attr := range columns {
				values = append(values, attrs[attr])
			}
			return cell(id, values)
		}
		cert := row(len(rows)+1, map[uint32][]byte{
			attrClass: word(classCertificate), attrCertType: word(0), attrValue: der, attrSubject: subject, attrID: sum1[:],
		})
		trust := row(len(rows)+2, map[uint32][]byte{
			attrClass: word(classTrust), attrServerAuth: word(trustedDelegator), attrClientAuth: word(mustVerify), attrCodeSign: word(mustVerify),
			attrEmail: word(mustVerify), attrStepUp: {0}, attrSHA1: sum1[:], attrMD5: sum5[:],
		})
		if size := cellsSize(cert, trust); size <= room {
			rows, room = append(rows, cert, trust), room-size
		}
	}
	var schema strings.Builder
	for _, attr := range columns {
		fmt.Fprintf(&schema, ", a%x", attr)
	}
	return database("nssPublic", "CREATE TABLE nssPublic (id"+schema.String()+")", rows)
}

// Ours reports whether Build made file, and if so whether it has changed since.
func Ours(file []byte) (ours, changed bool) {
	if len(file) < headerSize || !bytes.Equal(file[offsetApplication:][:4], []byte(application)) {
		return false, false
	}
	return true, binary.BigEndian.Uint32(file[offsetChanges:]) != 0
}

func word(n uint32) []byte { return binary.BigEndian.AppendUint32(nil, n) }

// names returns three fields of a certificate, each with its tag and length.
func names(der []byte) (serial, issuer, subject []byte, ok bool) {
	const versionTag = 0xa0
	_, certificate, _ := element(der)
	_, rest, _ := element(certificate)
	if len(rest) > 0 && rest[0] == versionTag {
		_, _, rest = element(rest)
	}
	var fields [5][]byte // serial, algorithm, issuer, validity, subject
	for i := range fields {
		fields[i], _, rest = element(rest)
	}
	return fields[0], fields[2], fields[4], fields[4] != nil
}

// element splits off the first element of DER. All is nil if it is malformed.
func element(der []byte) (whole, content, rest []byte) {
	if len(der) < 2 {
		return nil, nil, nil
	}
	head, size := 2, int(der[1])
	if size >= 0x80 {
		if head += size & 0x7f; head > min(4, len(der)) {
			return nil, nil, nil
		}
		size = 0
		for _, b := range der[2:head] {
			size = size<<8 | int(b)
		}
	}
	if head+size > len(der) {
		return nil, nil, nil
	}
	return der[:head+size], der[head : head+size], der[head+size:]
}
