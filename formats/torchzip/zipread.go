package torchzip

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"math"
	"slices"

	"github.com/moeckpt/moeckpt/formats/internal/input"
	"github.com/moeckpt/moeckpt/internal/store"
	"github.com/moeckpt/moeckpt/tensor"
)

// The zip records: their signatures, and their sizes less the names and extra fields.
const (
	localSignature, localSize     = "PK\x03\x04", 30
	centralSignature, centralSize = "PK\x01\x02", 46
	end64Signature, end64Size     = "PK\x06\x06", 56
	locatorSignature, locatorSize = "PK\x06\x07", 20
	endSignature, endSize         = "PK\x05\x06", 22

	zip64Tag = 1
	in64     = math.MaxUint32 // in a 32-bit field: the value is in a zip64 record
)

const (
	maxEntries = 1 << 19

	// reach covers all the headers at either end of a zip of one tensor. Reads take twice as much,
	// so that the one for the end of a zip also brings the start of the next.
	reach = 1024
)

var le = binary.LittleEndian

// entry is a record of the central directory.
type entry struct {
	name         []byte // below the archive's one folder
	header, size uint64
	crc          uint32
}

// window is a part of the file that has been read.
type window struct {
	offset int64
	data   []byte
}

// archive is a zip in a range of a file. It reuses its buffers from one zip to the next: a
// distributed checkpoint has so many small zips that archive/zip's allocations would outweigh the reads.
type archive struct {
	file        tensor.File
	start, size int64
	dataEnd     uint64 // where the directory begins
	folder      []byte
	entries     []entry // sorted by name; the names lie in tail
	head, tail  window
}

// open reads the directory, which may take up to limit bytes.
func (a *archive) open(f tensor.File, start, size int64, limit uint64) error {
	if start < 0 || size < 0 || size > math.MaxInt64-start {
		return fmt.Errorf("%d bytes at offset %d are not a range of a file", size, start)
	}
	if start+size > f.Size() {
		return input.CutShort(f.Size(), start+size)
	}
	if f != a.file {
		a.head.data, a.tail.data = a.head.data[:0], a.tail.data[:0]
	}
	*a = archive{file: f, start: start, size: size, entries: a.entries[:0], head: a.tail, tail: a.head}
	offset, length, err := a.findDirectory()
	if err != nil {
		return err
	}
	if length > limit {
		return fmt.Errorf("zip directory has %d bytes; the limit is %d", length, limit)
	}
	a.dataEnd = offset
	directory, err := a.read(&a.tail, offset, length)
	if err != nil {
		return err
	}
	if err := a.parseDirectory(directory); err != nil {
		return err
	}
	return a.checkByteOrder()
}

// read returns a range of the archive, valid until the next read through the same window.
func (a *archive) read(w *window, offset, size uint64) ([]byte, error) {
	if offset > uint64(a.size) || size > uint64(a.size)-offset {
		return nil, fmt.Errorf("zip is damaged: it points to %d bytes at offset %d, and has %d", size, offset, a.size)
	}
	from, to := a.start+int64(offset), a.start+int64(offset+size)
	if from < w.offset || to > w.offset+int64(len(w.data)) {
		n := int(min(max(to-from, 2*reach), a.file.Size()-from))
		*w = window{from, slices.Grow(w.data[:0], n)}
		if err := input.ReadAt(a.file, w.data[:n], from); err != nil {
			return nil, err
		}
		w.data = w.data[:n]
	}
	return w.data[from-w.offset : to-w.offset], nil
}

// findEnd returns the archive's last bytes, up to the end of its end record, which a comment may follow.
func (a *archive) findEnd() ([]byte, error) {
	const trailerSize = end64Size + locatorSize + endSize
	for _, size := range [...]int64{reach, trailerSize + math.MaxUint16} {
		size = min(size, a.size)
		tail, err := a.read(&a.tail, uint64(a.size-size), uint64(size))
		if err != nil {
			return nil, err
		}
		i := bytes.LastIndex(tail[:max(0, len(tail)-endSize+len(endSignature))], []byte(endSignature))
		if i >= 0 && i+endSize+int(le.Uint16(tail[i+20:])) == len(tail) && (i >= locatorSize || size == a.size) {
			return tail[:i+endSize], nil
		}
	}
	if head, _ := a.read(&a.head, 0, uint64(len(localSignature))); string(head) == localSignature {
		return nil, fmt.Errorf("cut short: has %d bytes, and lacks the directory that ends a zip; copy or download it again", a.size)
	}
	return nil, errors.New("not a torch.save zip")
}

func (a *archive) findDirectory() (offset, size uint64, err error) {
	tail, err := a.findEnd()
	if err != nil {
		return 0, 0, err
	}
	end, locator := tail[len(tail)-endSize:], tail[max(0, len(tail)-endSize-locatorSize):]
	if !bytes.HasPrefix(locator, []byte(locatorSignature)) {
		return uint64(le.Uint32(end[16:])), uint64(le.Uint32(end[12:])), nil
	}
	end64, err := a.read(&a.tail, le.Uint64(locator[8:]), end64Size)
	if err != nil {
		return 0, 0, err
	}
	if !bytes.HasPrefix(end64, []byte(end64Signature)) {
		return 0, 0, errors.New("zip is damaged: its zip64 end record is not where it says")
	}
	return le.Uint64(end64[48:]), le.Uint64(end64[40:]), nil
}

var errDirectory = errors.New("zip is damaged: its directory cannot be read")

func (a *archive) parseDirectory(rest []byte) error {
	for len(rest) > 0 {
		if len(rest) < centralSize || !bytes.HasPrefix(rest, []byte(centralSignature)) {
			return errDirectory
		}
		nameEnd := centralSize + int(le.Uint16(rest[28:]))
		extraEnd := nameEnd + int(le.Uint16(rest[30:]))
		end := extraEnd + int(le.Uint16(rest[32:]))
		if end > len(rest) {
			return errDirectory
		}
		if err := a.addEntry(rest, rest[centralSize:nameEnd], rest[nameEnd:extraEnd]); err != nil {
			return fmt.Errorf("zip entry %.200q: %w", rest[centralSize:nameEnd], err)
		}
		rest = rest[end:]
	}
	slices.SortFunc(a.entries, func(x, y entry) int { return bytes.Compare(x.name, y.name) })
	for i := 1; i < len(a.entries); i++ {
		if name := a.entries[i].name; bytes.Equal(name, a.entries[i-1].name) {
			return fmt.Errorf("zip has the entry %.200q twice", name)
		}
	}
	return nil
}

func (a *archive) addEntry(record, path, extra []byte) error {
	if len(a.entries) == 0 {
		a.folder = path[:bytes.IndexByte(path, '/')+1]
	}
	name, inFolder := bytes.CutPrefix(path, a.folder)
	switch {
	case !inFolder:
		return fmt.Errorf("lies outside the folder %.200q, so torch.save did not write this zip", a.folder)
	case len(a.entries) == maxEntries:
		return fmt.Errorf("is past the limit of %d entries", maxEntries)
	case le.Uint16(record[8:])&1 != 0 || le.Uint16(record[10:]) != 0:
		return errors.New("is compressed or encrypted; load the file and save it again with torch.save")
	}
	size, stored, header := uint64(le.Uint32(record[24:])), uint64(le.Uint32(record[20:])), uint64(le.Uint32(record[42:]))
	wide := zip64Field(extra)
	for _, field := range [...]*uint64{&size, &stored, &header} {
		if *field == in64 && len(wide) >= 8 {
			*field, wide = le.Uint64(wide), wide[8:]
		}
	}
	if size != stored {
		return fmt.Errorf("has %d bytes, yet takes %d", size, stored)
	}
	a.entries = append(a.entries, entry{name, header, size, le.Uint32(record[16:])})
	return nil
}

func zip64Field(extra []byte) []byte {
	for len(extra) >= 4 {
		end := min(4+int(le.Uint16(extra[2:])), len(extra))
		if le.Uint16(extra) == zip64Tag {
			return extra[4:end]
		}
		extra = extra[end:]
	}
	return nil
}

func (a *archive) find(name string) (entry, bool) {
	i, found := slices.BinarySearchFunc(a.entries, []byte(name), func(e entry, name []byte) int { return bytes.Compare(e.name, name) })
	if !found {
		return entry{}, false
	}
	return a.entries[i], true
}

// expectHeaders spares slow storage a request, one after the other, for each entry's local header.
func (a *archive) expectHeaders() {
	if !store.IsSlow(a.file) {
		return
	}
	headers := make([]store.Range, len(a.entries))
	for i, e := range a.entries {
		start := a.start + int64(min(e.header, uint64(a.size)))
		headers[i] = store.Range{Start: start, End: start + 2*reach}
	}
	store.Expect(a.file, headers)
}

// locate returns the range of the file that holds an entry's data.
func (a *archive) locate(name string) (tensor.Storage, error) {
	e, found := a.find(name)
	if !found {
		return tensor.Storage{}, fmt.Errorf("zip has no entry %.200q", name)
	}
	// Only the local header knows its own size: torch pads it there, and not in the directory.
	local, err := a.read(&a.head, e.header, uint64(localSize+len(a.folder)+len(name)))
	if err != nil {
		return tensor.Storage{}, err
	}
	offset := e.header + localSize + uint64(le.Uint16(local[26:])) + uint64(le.Uint16(local[28:]))
	if !bytes.HasPrefix(local, []byte(localSignature)) || !bytes.HasSuffix(local, e.name) ||
		offset > a.dataEnd || e.size > a.dataEnd-offset {
		return tensor.Storage{}, fmt.Errorf("zip is damaged: entry %.200q is not where its directory says", name)
	}
	return tensor.Storage{Offset: a.start + int64(offset), Size: int64(e.size), CRC32: e.crc}, nil
}

// load returns a small entry's data, valid until the next load or locate.
func (a *archive) load(name string, limit int64) ([]byte, error) {
	where, err := a.locate(name)
	if err != nil {
		return nil, err
	}
	if where.Size > limit {
		return nil, fmt.Errorf("zip entry %q has %d bytes; the limit is %d", name, where.Size, limit)
	}
	data, err := a.read(&a.head, uint64(where.Offset-a.start), uint64(where.Size))
	if err == nil && where.CRC32 != 0 && crc32.ChecksumIEEE(data) != where.CRC32 {
		return nil, fmt.Errorf("zip entry %q is damaged: its CRC-32 does not match", name)
	}
	return data, err
}

func (a *archive) checkByteOrder() error {
	// Reading the start first brings in the other small entries too.
	if _, err := a.read(&a.head, 0, localSize); err != nil {
		return err
	}
	if _, found := a.find(byteOrderEntry); !found {
		return nil
	}
	order, err := a.load(byteOrderEntry, reach)
	if err == nil && string(order) != byteOrder {
		return fmt.Errorf("byte order is %.20q; only little-endian files can be read", order)
	}
	return err
}
