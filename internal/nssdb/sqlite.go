package nssdb

import "encoding/binary"

// This file writes an SQLite database of two pages: the schema, and one table.

const (
	minPage, maxPage = 4096, 65536
	// pageSlack covers a page's header, and keeps any row below the size at which it would overflow.
	pageSlack  = 64
	headerSize = 100

	offsetChanges     = 24
	offsetApplication = 68
	application       = "Trpr"
)

func database(table, schema string, rows [][]byte) []byte {
	size := minPage
	for size < cellsSize(rows...)+pageSlack {
		size *= 2
	}
	file := make([]byte, 2*size)
	copy(file, "SQLite format 3\x00")
	binary.BigEndian.PutUint16(file[16:], uint16(size|size>>16)) // 1 stands for 65536
	copy(file[18:], []byte{1, 1, 0, 64, 32, 32})                 // no WAL, no reserved bytes, and three constants
	binary.BigEndian.PutUint32(file[28:], 2)                     // pages
	binary.BigEndian.PutUint32(file[44:], 4)                     // the schema's format
	binary.BigEndian.PutUint32(file[56:], 1)                     // UTF-8
	copy(file[offsetApplication:], application)
	fillLeaf(file[:size], headerSize, cell(1, []any{"table", table, table, 2, schema}))
	fillLeaf(file[size:], 0, rows...)
	return file
}

// fillLeaf lays out a table's page, whose header is at start.
func fillLeaf(page []byte, start int, cells ...[]byte) {
	const tableLeaf = 13
	end := len(page)
	for i, c := range cells {
		end -= len(c)
		copy(page[end:], c)
		binary.BigEndian.PutUint16(page[start+8+2*i:], uint16(end))
	}
	page[start] = tableLeaf
	binary.BigEndian.PutUint16(page[start+3:], uint16(len(cells)))
	binary.BigEndian.PutUint16(page[start+5:], uint16(end))
}

// cellsSize counts each cell's pointer too.
func cellsSize(cells ...[]byte) (size int) {
	for _, c := range cells {
		size += len(c) + 2
	}
	return size
}

// cell encodes a row of small integers, strings and blobs. A nil blob is NULL.
func cell(rowID int, values []any) []byte {
	var types, body []byte
	for _, value := range values {
		switch v := value.(type) {
		case int:
			types, body = append(types, 4), binary.BigEndian.AppendUint32(body, uint32(v))
		case string:
			types, body = appendVarint(types, 13+2*len(v)), append(body, v...)
		case []byte:
			if v == nil {
				types = append(types, 0)
			} else {
				types, body = appendVarint(types, 12+2*len(v)), append(body, v...)
			}
		}
	}
	head := len(types) + 1 // the header's size counts itself
	if head > 0x7f {
		head++
	}
	record := append(append(appendVarint(nil, head), types...), body...)
	return append(appendVarint(appendVarint(nil, len(record)), rowID), record...)
}

func appendVarint(out []byte, n int) []byte {
	for shift := 28; shift > 0; shift -= 7 {
		if n>>shift > 0 {
			out = append(out, byte(n>>shift)|0x80)
		}
	}
	return append(out, byte(n)&0x7f)
}
