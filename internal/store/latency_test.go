package store

import (
	"bytes"
	"math/rand/v2"
	"sync/atomic"
	"testing"
	"time"

	"github.com/moeckpt/moeckpt/internal/must"
)

// counted is a file in memory that counts what is asked of it.
type counted struct {
	data         []byte
	calls, bytes atomic.Int64
}

func (*counted) Close() error { return nil }

func (c *counted) ReadAt(data []byte, offset int64) (int, error) {
	c.calls.Add(1)
	c.bytes.Add(int64(len(data)))
	return bytes.NewReader(c.data).ReadAt(data, offset)
}

func slowFile(size int) (*File, *counted) {
	c := &counted{data: make([]byte, size)}
	_, _ = rand.NewChaCha8([32]byte{}).Read(c.data)
	return &File{pool: newPool(func(string, Version) (Reader, error) { return c, nil }), version: Version{Size: int64(size)}, remote: true}, c
}

func TestOnlyAStreakOfSlowReadsMakesAFileSlow(t *testing.T) {
	file, _ := slowFile(1)
	file.remote = false
	for i := range 100 {
		file.pool.stopwatch.note(100, time.Duration(i%5)*time.Second)
		file.pool.stopwatch.note(1<<20, time.Second)
	}
	if IsSlow(file) {
		t.Error("hiccups and large reads made it slow")
	}
	for range 8 {
		file.pool.stopwatch.note(100, 30*time.Millisecond)
	}
	if !IsSlow(file) {
		t.Error("it is not slow")
	}
}

func TestReadAllJoinsNeighboursAndCutsLongReads(t *testing.T) {
	file, c := slowFile(12 << 20)
	var reads []Read
	for row := range int64(100) {
		reads = append(reads, Read{file, row * 10_000, make([]byte, 2000)})
	}
	reads = append(reads, Read{file, 3 << 20, make([]byte, 9<<20)})
	must.OK(t, ReadAll(reads))
	for _, r := range reads {
		if !bytes.Equal(r.Data, c.data[r.Offset:r.end()]) {
			t.Fatalf("the read at %d is wrong", r.Offset)
		}
	}
	if c.calls.Load() != 3 {
		t.Errorf("%d requests", c.calls.Load())
	}
}

func TestExpectedRangesAreFetchedOnceAndTogether(t *testing.T) {
	file, c := slowFile(4 << 20)
	random := rand.New(rand.NewPCG(1, 2))
	var ranges []Range
	for at := int64(0); at < 4<<20-3000; at += 1 + random.Int64N(3000) {
		ranges = append(ranges, Range{at, at + random.Int64N(3000)})
	}
	random.Shuffle(len(ranges), func(i, j int) { ranges[i], ranges[j] = ranges[j], ranges[i] })
	Expect(file, ranges)
	for _, r := range ranges {
		data := make([]byte, r.End-r.Start)
		if must.Get(file.ReadAt(data, r.Start)); !bytes.Equal(data, c.data[r.Start:r.End]) {
			t.Fatalf("%v is wrong", r)
		}
	}
	if c.calls.Load() > 12 || c.bytes.Load() > 4<<20+30_000 {
		t.Errorf("%d requests for %d bytes", c.calls.Load(), c.bytes.Load())
	}
}
