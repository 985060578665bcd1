package store

import (
	"context"
	"errors"
	"io"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/moeckpt/moeckpt/internal/workers"
)

const (
	// InFlight is how many requests to keep going where each is mostly waiting, on any number of cores.
	InFlight = 32
	// RequestBytes is about the most that one request to a slow store takes.
	RequestBytes = 8 << 20

	// Ranges are joined over a gap that takes less time to fetch than a request does to begin.
	joinedGap   = 256 << 10
	joinedBytes = 2 << 20
	// readsAtOnce bounds the requests of one call of ReadAll.
	readsAtOnce = 8
)

// A stopwatch finds a mounted file system slow once several small reads in a row have been.
type stopwatch struct {
	streak atomic.Int32
	slow   atomic.Bool
}

func (s *stopwatch) note(size int, took time.Duration) {
	const small, slowRead, enough = 64 << 10, 4 * time.Millisecond, 8
	switch {
	case size > small:
	case took < slowRead:
		s.streak.Store(0)
	case s.streak.Add(1) >= enough:
		s.slow.Store(true)
	}
}

// IsSlow reports whether each read of a file waits long, so that reads should be few, large and concurrent.
func IsSlow(file io.ReaderAt) bool {
	f, ok := file.(*File)
	return ok && (f.remote || f.pool.stopwatch.slow.Load())
}

// A Read asks for Data to be filled from an offset of a file.
type Read struct {
	File   io.ReaderAt
	Offset int64
	Data   []byte
}

func (r Read) end() int64 { return r.Offset + int64(len(r.Data)) }

// ReadAll does reads of slow files in few requests, several at a time. It joins neighbours that follow
// each other in the list, and cuts long reads.
func ReadAll(reads []Read) error {
	var requests [][]Read
	for len(reads) > 0 {
		first, count := reads[0], 1
		for count < len(reads) && reads[count].follows(reads[count-1]) && reads[count].end()-first.Offset <= joinedBytes {
			count++
		}
		if count > 1 {
			requests = append(requests, reads[:count])
		} else {
			for data := range slices.Chunk(first.Data, RequestBytes) {
				requests = append(requests, []Read{{first.File, first.Offset, data}})
				first.Offset += int64(len(data))
			}
		}
		reads = reads[count:]
	}
	return workers.Each(context.Background(), readsAtOnce, len(requests), func(i int) error { return readJoined(requests[i]) })
}

func (r Read) follows(before Read) bool {
	gap := r.Offset - before.end()
	return r.File == before.File && gap >= 0 && gap <= joinedGap
}

var (
	joinBuffers = sync.Pool{New: func() any { return new([joinedBytes]byte) }}
	// joining holds a token for each of those in use.
	joining = make(chan struct{}, InFlight)
)

func readJoined(reads []Read) error {
	whole := reads[0]
	if len(reads) == 1 {
		return whole.do()
	}
	joining <- struct{}{}
	buffer := joinBuffers.Get().(*[joinedBytes]byte)
	defer func() { joinBuffers.Put(buffer); <-joining }()
	whole.Data = buffer[:reads[len(reads)-1].end()-whole.Offset]
	if err := whole.do(); err != nil {
		return err
	}
	for _, r := range reads {
		copy(r.Data, whole.Data[r.Offset-whole.Offset:])
	}
	return nil
}

func (r Read) do() error {
	n, err := r.File.ReadAt(r.Data, r.Offset)
	if n == len(r.Data) && errors.Is(err, io.EOF) {
		return nil
	}
	return err
}
