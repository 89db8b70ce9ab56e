package gateway

import (
	"net/netip"
	"strings"
	"testing"

	"pgregory.net/rapid"
)

func (p policy) allows(name string, addr netip.Addr) bool {
	host := prefixes(hostV4+"/32", hostV6+"/128", "2002:c000:201::1/128")
	return p.judge(target{name: name, addr: netip.AddrPortFrom(addr, 443)}, host) == nil
}

func TestJudge(t *testing.T) {
	for want, addrs := range map[bool]string{
		false: `0.0.0.0 0.255.255.255 10.0.0.0 10.255.255.255 100.64.0.0 100.127.255.255 127.0.0.1 169.254.169.254
			172.16.0.0 172.31.255.255 192.0.0.192 192.168.0.1 198.18.0.0 198.19.255.255 224.0.0.1 240.0.0.1 255.255.255.255
			168.63.129.16 :: ::1 ::2 fc00::1 fd00:ec2::254 fe80::1 fe80::1%eth0 fec0::1 ff02::1 64:ff9b:1::1 2001::1
			203.0.113.1 2001:db8::1 2002:c000:201::1`,
		true: `1.0.0.0 9.255.255.255 11.0.0.0 100.63.255.255 100.128.0.0 172.15.255.255 172.32.0.0 198.17.255.255
			198.20.0.0 223.255.255.255 168.63.129.17 192.0.2.1 198.51.100.1 203.0.113.2 2001:db8::2`,
	} {
		for text := range strings.FieldsSeq(addrs) {
			equal(t, text+" allowed", policy{}.allows("", netip.MustParseAddr(text)), want)
		}
	}
}

func TestEmbeddedAddressesAreJudgedByTheirIPv4(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		p := policy{allow: prefixes(rapid.SampledFrom([]string{"::/0", "10.0.0.0/8", hostV4 + "/32"}).Draw(t, "allow"))}
		b := rapid.SampledFrom([][4]byte{{10, 1, 1}, {127}, {169, 254, 169}, {203, 0, 113}, {192, 0, 2}}).Draw(t, "net")
		b[3] = rapid.Byte().Draw(t, "host")
		v4 := netip.AddrFrom4(b)
		forms := []netip.Addr{netip.AddrFrom16([16]byte{0x20, 2, b[0], b[1], b[2], b[3], 15: 7})}
		for _, prefix := range []string{"::ffff:", "::ffff:0:", "::", "64:ff9b::"} {
			forms = append(forms, netip.MustParseAddr(prefix+v4.String()))
		}
		for _, form := range forms {
			if p.allows("", form) != p.allows("", v4) {
				t.Fatalf("%s and %s are judged differently", form, v4)
			}
		}
	})
}

func TestHandBuiltConfigIsNormalized(t *testing.T) {
	db, other := netip.MustParseAddr("10.0.0.5"), netip.MustParseAddr("10.0.0.6")
	p := New(Config{Resolve: map[string][]netip.Addr{"DB.test.": {netip.AddrFrom16(db.As16())}, "": {other}}}).policy
	equal(t, "by name", p.allows("db.test", db), true)
	equal(t, "bare", p.allows("", db), false)
	equal(t, "by the empty name", p.allows("", other), false)
}
