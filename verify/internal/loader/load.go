package loader

import (
	"sync"
	"sync/atomic"

	"github.com/moeckpt/moeckpt/internal/crash"
	"github.com/moeckpt/moeckpt/kernels"
)

// load is one allocation on the device, and how to fill it.
type load struct {
	// Weights has no Memory until the load's turn comes.
	kernels.Weights
	// read fills dst with some rows of one matrix.
	read func(matrix, first, rows int, dst []byte) error
	// side is 0 or 1, for the checkpoint of the piece that it is loaded for.
	side int
	// slow says that some of it comes from a slow store.
	slow bool
	// cost is the room that it takes.
	cost int64
	// first and last are the pieces between which it stays on the device, if more than one thing uses it.
	first, last int

	unfilled atomic.Int64
	ready    chan struct{}
	freed    atomic.Bool
}

func (l *load) size() int64 { return int64(l.Count * l.Out * l.In * l.DType.Size()) }

// bandBytes lets a GPU upload one band while the next is read, and keeps both in cache. A server likes fewer requests.
func (l *load) bandBytes() int {
	if l.slow {
		return kernels.FillBytes
	}
	return kernels.FillBytes / 2
}

// band is the rows of one matrix that one goroutine reads.
type band struct {
	load                *load
	matrix, first, rows int
}

// sideQueue is how many allocated loads of one checkpoint may be waiting to be read.
const sideQueue = 256

// dispatch allocates the loads in order, as room comes free. The readers then take bands of the two sides in turn,
// which keeps both checkpoints' storage busy.
func (l *Loader) dispatch() {
	defer close(l.bands)
	var dealers sync.WaitGroup
	defer dealers.Wait()
	var queues [2]chan *load
	for side := range queues {
		queues[side] = make(chan *load, sideQueue)
		defer close(queues[side])
		dealers.Go(func() {
			defer crash.Catch()
			for next := range queues[side] {
				l.deal(next)
			}
		})
	}
	for b := range l.batches {
		<-b.scheduled
		for _, next := range b.loads {
			if l.room.Acquire(l.ctx, next.cost) != nil {
				return
			}
			for len(l.held) > 0 && l.held[0].freed.Load() {
				l.held = l.held[1:]
			}
			l.held = append(l.held, next)
			next.Memory = l.device.NewWeights(next.DType, next.Count, next.Out, next.In).Memory
			queues[next.side] <- next
		}
	}
}

// deal hands a load's bands to the readers.
func (l *Loader) deal(to *load) {
	to.unfilled.Store(int64(to.Count * to.Out))
	rows := max(1, to.bandBytes()/(to.In*to.DType.Size()))
	for matrix := range to.Count {
		for first := 0; first < to.Out; first += rows {
			l.bands <- band{to, matrix, first, min(rows, to.Out-first)}
		}
	}
}

func (l *Loader) fill(b band) {
	if l.Err() != nil {
		return
	}
	to := b.load
	err := l.device.Fill(to.Weights, b.matrix*to.Out+b.first, b.rows, func(dst []byte) error { return to.read(b.matrix, b.first, b.rows, dst) })
	if err != nil {
		l.fail(err)
	} else if to.unfilled.Add(-int64(b.rows)) == 0 {
		close(to.ready)
	}
}

// await reports whether a load, which may be nil, has arrived.
func (l *Loader) await(awaited *load) bool {
	if awaited == nil {
		return true
	}
	select {
	case <-awaited.ready:
		return true
	case <-l.ctx.Done():
		return false
	}
}

func (l *Loader) free(done *load) {
	if done != nil && !done.freed.Swap(true) {
		l.device.FreeWeights(done.Weights)
		l.room.Release(done.cost)
	}
}
