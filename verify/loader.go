package verify

import (
	"context"
	"sync"
	"sync/atomic"

	"github.com/zeebo/xxh3"
	"golang.org/x/sync/semaphore"

	"github.com/moeckpt/moeckpt/internal/crash"
	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/tensor"
)

// piecesInBudget is how many of the largest pieces fit in the budget: enough for some to be read
// while others are uploaded and one is multiplied.
const piecesInBudget = 8

// loader streams weights to a device ahead of their use, under a budget.
//
// Pieces are loaded in the order in which they were planned, and each waits for room that earlier
// ones give back. So every piece must be used, once, and in that order.
type loader struct {
	device  kernels.Device
	budget  int64
	room    *semaphore.Weighted
	planned []*piece
	batches chan []*piece
	bands   chan band
	workers sync.WaitGroup
	// held lists the pieces that may be on the device. It belongs to dispatch until close.
	held []*piece

	ctx  context.Context
	fail context.CancelCauseFunc
}

// piece is the same rows of one or more matrices of one shape: several whole experts, or a part of one.
type piece struct {
	matrices       []Weight
	first          int // the index of matrices[0] in its stack
	firstRow, rows int
	dtype          tensor.DType
	// prints receives a hash of the first bytes of each matrix.
	prints []uint64

	weights  kernels.Weights
	unfilled atomic.Int64
	ready    chan struct{}
	freed    atomic.Bool
}

// band is the rows of one matrix that one goroutine reads.
type band struct {
	piece               *piece
	matrix, first, rows int
}

func newLoader(ctx context.Context, device kernels.Device, budget int64, jobs int) *loader {
	l := &loader{
		device: device, budget: budget, room: semaphore.NewWeighted(budget),
		batches: make(chan []*piece, 2), bands: make(chan band, jobs),
	}
	l.ctx, l.fail = context.WithCancelCause(ctx)
	l.workers.Go(func() {
		defer crash.Catch()
		l.dispatch()
	})
	for range jobs {
		l.workers.Go(func() {
			defer crash.Catch()
			for b := range l.bands {
				l.fill(b)
			}
		})
	}
	return l
}

// err returns the first failure of the loader or its user, after which nothing more is loaded.
func (l *loader) err() error { return context.Cause(l.ctx) }

// plan cuts a stack of matrices of one shape into pieces, and queues them.
func (l *loader) plan(matrices []Weight, prints []uint64) []*piece {
	dtype := deviceType(matrices)
	out, in := matrices[0].Len(0), matrices[0].Len(1)
	rows := max(1, int(l.budget/piecesInBudget)/max(1, in*dtype.Size()))
	together := max(1, rows/max(1, out))
	var pieces []*piece
	for first := 0; first < len(matrices); first += together {
		end := min(first+together, len(matrices))
		for row := 0; row < out && in > 0; row += rows {
			pieces = append(pieces, &piece{
				matrices: matrices[first:end], first: first, firstRow: row, rows: min(rows, out-row),
				dtype: dtype, prints: prints[first:end], ready: make(chan struct{}),
			})
		}
	}
	l.planned = append(l.planned, pieces...)
	return pieces
}

// deviceType returns the narrowest type that a device multiplies and that holds the matrices.
func deviceType(matrices []Weight) tensor.DType {
	for _, dtype := range []tensor.DType{tensor.BF16, tensor.F16} {
		holds := true
		for _, m := range matrices {
			holds = holds && dtype.Holds(m.dtype)
		}
		if holds {
			return dtype
		}
	}
	return tensor.F32
}

// start begins to load what has been planned. At most two such batches may be waiting for use.
func (l *loader) start() {
	select {
	case l.batches <- l.planned:
	case <-l.ctx.Done():
	}
	l.planned = nil
}

func (l *loader) dispatch() {
	defer close(l.bands)
	for batch := range l.batches {
		for _, p := range batch {
			if l.room.Acquire(l.ctx, l.cost(p)) != nil {
				return
			}
			for len(l.held) > 0 && l.held[0].freed.Load() {
				l.held = l.held[1:]
			}
			l.held = append(l.held, p)
			l.deal(p)
		}
	}
}

// cost is at most the budget, so that a single row that exceeds it can still be loaded.
func (l *loader) cost(p *piece) int64 {
	return min(l.budget, int64(len(p.matrices)*p.rows*p.matrices[0].Len(1)*p.dtype.Size()))
}

// deal allocates a piece and hands its bands to the readers.
func (l *loader) deal(p *piece) {
	in := p.matrices[0].Len(1)
	p.weights = l.device.NewWeights(p.dtype, len(p.matrices), p.rows, in)
	p.unfilled.Store(int64(len(p.matrices) * p.rows))
	rows := max(1, kernels.FillBytes/(in*p.dtype.Size()))
	for matrix := range p.matrices {
		for first := 0; first < p.rows; first += rows {
			l.bands <- band{p, matrix, first, min(rows, p.rows-first)}
		}
	}
}

func (l *loader) fill(b band) {
	if l.err() != nil {
		return
	}
	const printBytes = 4096
	p := b.piece
	w := p.matrices[b.matrix]
	box := tensor.Whole(w.shape).With(0, p.firstRow+b.first, b.rows)
	err := l.device.Fill(p.weights, b.matrix*p.rows+b.first, b.rows, func(dst []byte) error {
		err := w.Read(box, tensor.BlockOf(dst, p.dtype, box.Size))
		if box.Start[0] == 0 {
			p.prints[b.matrix] = xxh3.Hash(dst[:min(len(dst), printBytes)])
		}
		return err
	})
	if err != nil {
		l.fail(err)
	} else if p.unfilled.Add(-int64(b.rows)) == 0 {
		close(p.ready)
	}
}

// use waits for a piece, hands it to compute, and gives its room back. After a failure it does nothing.
func (l *loader) use(p *piece, compute func(kernels.Weights)) {
	select {
	case <-p.ready:
		compute(p.weights)
		l.device.FreeWeights(p.weights)
		p.freed.Store(true)
		l.room.Release(l.cost(p))
	case <-l.ctx.Done():
	}
}

// close stops the readers and frees what was loaded but not used.
func (l *loader) close() {
	l.fail(nil)
	close(l.batches)
	l.workers.Wait()
	for _, p := range l.held {
		if !p.freed.Load() {
			l.device.FreeWeights(p.weights)
		}
	}
}
