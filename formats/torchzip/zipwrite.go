package torchzip

import (
	"hash/crc32"
	"math"
	"strconv"

	"github.com/moeckpt/moeckpt/formats"
)

const (
	folder       = "archive/"
	smallEntries = 3 // the pickle, the byte order and the version
	alignment    = 64
	paddingTag   = "FB"
	zipVersion   = 45       // the first with zip64
	zipDate      = 1<<5 | 1 // 1 January 1980, the earliest, so that output never depends on the clock
)

// contents is what an Image keeps in memory. A plan holds many images, so the frame is built on demand.
type contents struct {
	program []byte
	sizes   []int64 // of the storages
}

func (c contents) image() formats.Image {
	z := c.write(make([]uint32, len(c.sizes)))
	return formats.Image{
		Size:    z.position(),
		Offsets: z.offsets,
		Frame:   func(crcs []uint32) []formats.Patch { return c.write(crcs).patches() },
	}
}

// write leaves out the entry ".format_version": with it, torch may work out where the storages are
// from the way that its own writer lays them out.
func (c contents) write(crcs []uint32) *zipWriter {
	const perLocal, perCentral = 2 * alignment, centralSize + 24
	z := &zipWriter{
		frame:     make([]byte, 0, len(c.program)+(perLocal+perCentral)*(len(c.sizes)+smallEntries)),
		directory: make([]byte, 0, perCentral*(len(c.sizes)+smallEntries)),
		offsets:   make([]int64, 0, len(c.sizes)),
		cuts:      make([]int, 0, len(c.sizes)),
	}
	z.small(pickleEntry, c.program)
	z.small(byteOrderEntry, []byte(byteOrder))
	z.small(versionEntry, []byte(version))
	for i, size := range c.sizes {
		z.header(storagePrefix+strconv.Itoa(i), size, crcs[i])
		z.offsets, z.cuts = append(z.offsets, z.position()), append(z.cuts, len(z.frame))
		z.skipped += size
	}
	z.finish(len(c.sizes) + smallEntries)
	return z
}

// zipWriter writes a zip with the storages' bytes left out.
type zipWriter struct {
	frame     []byte
	directory []byte
	offsets   []int64 // of each storage in the file
	cuts      []int   // of each storage in frame
	skipped   int64
}

func (z *zipWriter) position() int64 { return int64(len(z.frame)) + z.skipped }

func (z *zipWriter) patches() []formats.Patch {
	patches := make([]formats.Patch, 0, len(z.cuts)+1)
	start := 0
	for i, cut := range z.cuts {
		patches = append(patches, formats.Patch{Offset: z.offsets[i] - int64(cut-start), Data: z.frame[start:cut:cut]})
		start = cut
	}
	return append(patches, formats.Patch{Offset: z.skipped + int64(start), Data: z.frame[start:]})
}

func (z *zipWriter) small(name string, data []byte) {
	z.header(name, int64(len(data)), crc32.ChecksumIEEE(data))
	z.frame = append(z.frame, data...)
}

// header writes an entry's local header, and its record for the directory.
func (z *zipWriter) header(name string, size int64, crc uint32) {
	name = folder + name
	offset := z.position()

	local := zip64Extra(size, size)
	padding := -(offset + int64(localSize+len(name)+len(local)+4)) & (alignment - 1)
	z.frame = appendCommon(append(z.frame, localSignature...), crc, size, len(name), len(local)+4+int(padding))
	z.frame = append(append(append(z.frame, name...), local...), paddingTag...)
	z.frame = append(le.AppendUint16(z.frame, uint16(padding)), make([]byte, padding)...)

	central := zip64Extra(size, size, offset)
	d := le.AppendUint16(append(z.directory, centralSignature...), zipVersion)
	d = appendCommon(d, crc, size, len(name), len(central))
	d = append(d, make([]byte, 10)...) // no comment, disk 0, no attributes
	z.directory = append(append(append32(d, offset), name...), central...)
}

// appendCommon appends the fields that a local header and a directory record share.
func appendCommon(b []byte, crc uint32, size int64, nameSize, extraSize int) []byte {
	b = append(le.AppendUint16(b, zipVersion), make([]byte, 6)...) // no flags, stored, midnight
	b = le.AppendUint32(le.AppendUint16(b, zipDate), crc)
	b = append32(append32(b, size), size)
	return le.AppendUint16(le.AppendUint16(b, uint16(nameSize)), uint16(extraSize))
}

func append32(b []byte, value int64) []byte { return le.AppendUint32(b, uint32(min(value, in64))) }

// zip64Extra returns an extra field of the values that append32 cannot hold, or nil if there are none.
func zip64Extra(values ...int64) []byte {
	var wide []byte
	for _, value := range values {
		if value >= in64 {
			wide = le.AppendUint64(wide, uint64(value))
		}
	}
	if wide == nil {
		return nil
	}
	return append([]byte{zip64Tag, 0, byte(len(wide)), 0}, wide...)
}

// finish writes the directory and the end records. Like torch, it writes the zip64 ones at any size.
func (z *zipWriter) finish(entries int) {
	offset, size := z.position(), int64(len(z.directory))
	b := append(z.frame, z.directory...)

	b = le.AppendUint64(append(b, end64Signature...), end64Size-12) // the size of the rest
	b = le.AppendUint16(le.AppendUint16(b, zipVersion), zipVersion)
	for _, field := range []int64{0 /* two disk numbers */, int64(entries), int64(entries), size, offset} {
		b = le.AppendUint64(b, uint64(field))
	}

	b = le.AppendUint32(append(b, locatorSignature...), 0)
	b = le.AppendUint32(le.AppendUint64(b, uint64(offset+size)), 1) // one disk

	count := uint16(min(entries, math.MaxUint16))
	b = le.AppendUint32(append(b, endSignature...), 0)
	b = le.AppendUint16(le.AppendUint16(b, count), count)
	z.frame = le.AppendUint16(append32(append32(b, size), offset), 0) // no comment
}
