package run

import (
	"hash/crc32"
	"math/rand/v2"
	"testing"

	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/internal/store"
)

// countingFile counts the bytes that are read from it.
type countingFile struct {
	data []byte
	read int
}

func (f *countingFile) Name() string { return "counting" }
func (f *countingFile) Size() int64  { return int64(len(f.data)) }

func (f *countingFile) ReadAt(data []byte, offset int64) (int, error) {
	f.read += len(data)
	return copy(data, f.data[offset:]), nil
}

func TestOnlyUnreadBytesAreReadForAChecksum(t *testing.T) {
	r := rand.New(rand.NewPCG(2, 2))
	for round := range 200 {
		file := &countingFile{data: make([]byte, 1+r.IntN(3000))}
		_, _ = rand.NewChaCha8([32]byte{byte(round)}).Read(file.data)
		all, seen := cutFile(file.Size(), []int64{r.Int64N(file.Size()), r.Int64N(file.Size())}), map[int]bool{}
		for range r.IntN(30) {
			start := r.IntN(len(file.data))
			length := 1 + r.IntN(1+r.IntN(300))
			pitch := length + r.IntN(3)*r.IntN(100)
			read := store.Runs{Offset: int64(start), Length: int64(length), Pitch: int64(pitch)}
			for left := r.IntN(6); left > 0 && start+length <= len(file.data); left, start = left-1, start+pitch {
				read.Data = append(read.Data, file.data[start:start+length]...)
				for at := range length {
					seen[start+at] = true
				}
			}
			all.add(read)
		}
		must.OK(t, all.readRest(t.Context(), file))
		if crc, summed := all.checksum(); crc != crc32.ChecksumIEEE(file.data) || summed != file.Size() || file.read != len(file.data)-len(seen) {
			t.Fatalf("round %d: CRC %08x of %d bytes, after reading %d of %d with %d seen", round, crc, summed, file.read, len(file.data), len(seen))
		}
	}
}
