// Package loader reads weights and uploads them to a device, ahead of the forward pass that uses them.
package loader

import (
	"context"
	"sync"
	"sync/atomic"

	"github.com/zeebo/xxh3"
	"golang.org/x/sync/semaphore"

	"github.com/moeckpt/moeckpt/internal/crash"
	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/tensor"
	"github.com/moeckpt/moeckpt/verify/internal/rankview"
)

// piecesInBudget is how many of the largest pieces fit in the budget: enough for some to be read
// while others are uploaded and one is multiplied.
const piecesInBudget = 8

// Loader streams weights to a device ahead of their use, under a budget.
//
// Pieces are loaded in the order in which they were planned, and each waits for room that earlier
// ones give back. So every piece must be used, once, and in that order.
type Loader struct {
	device  kernels.Device
	budget  int64
	room    *semaphore.Weighted
	planned []*Piece
	batches chan []*Piece
	bands   chan band
	workers sync.WaitGroup
	// held lists the pieces that may be on the device. It belongs to dispatch until Close.
	held []*Piece

	ctx  context.Context
	fail context.CancelCauseFunc
}

// Piece is the same rows of one or more matrices of one shape: several whole experts, or a part of one.
type Piece struct {
	// First is the index of its first matrix in the stack.
	First, FirstRow, Rows int

	matrices []rankview.Weight
	dtype    tensor.DType
	hashes   []uint64

	weights  kernels.Weights
	unfilled atomic.Int64
	ready    chan struct{}
	freed    atomic.Bool
}

// band is the rows of one matrix that one goroutine reads.
type band struct {
	piece               *Piece
	matrix, first, rows int
}

// New starts so many readers. They stop when ctx ends, or on Close.
func New(ctx context.Context, device kernels.Device, budget int64, jobs int) *Loader {
	l := &Loader{
		device: device, budget: budget, room: semaphore.NewWeighted(budget),
		batches: make(chan []*Piece, 2), bands: make(chan band, jobs),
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

// Err returns the first failure of the loader or its user, after which nothing more is loaded.
func (l *Loader) Err() error { return context.Cause(l.ctx) }

// Fail stops the loader with an error, unless it has stopped already.
func (l *Loader) Fail(err error) { l.fail(err) }

// Plan cuts a stack of matrices of one shape into pieces, and queues them. As they are read, hashes
// receives a hash of the first bytes of each matrix.
func (l *Loader) Plan(matrices []rankview.Weight, hashes []uint64) []*Piece {
	dtype := deviceType(matrices)
	out, in := matrices[0].Len(0), matrices[0].Len(1)
	rows := max(1, int(l.budget/piecesInBudget)/max(1, in*dtype.Size()))
	together := max(1, rows/max(1, out))
	var pieces []*Piece
	for first := 0; first < len(matrices); first += together {
		end := min(first+together, len(matrices))
		for row := 0; row < out && in > 0; row += rows {
			pieces = append(pieces, &Piece{
				matrices: matrices[first:end], First: first, FirstRow: row, Rows: min(rows, out-row),
				dtype: dtype, hashes: hashes[first:end], ready: make(chan struct{}),
			})
		}
	}
	l.planned = append(l.planned, pieces...)
	return pieces
}

// deviceType returns the narrowest type that a device multiplies and that holds the matrices.
func deviceType(matrices []rankview.Weight) tensor.DType {
	for _, dtype := range []tensor.DType{tensor.BF16, tensor.F16} {
		holds := true
		for _, m := range matrices {
			holds = holds && dtype.Holds(m.DType())
		}
		if holds {
			return dtype
		}
	}
	return tensor.F32
}

// Start begins to load what has been planned. At most two such batches may be waiting for use.
func (l *Loader) Start() {
	select {
	case l.batches <- l.planned:
	case <-l.ctx.Done():
	}
	l.planned = nil
}

func (l *Loader) dispatch() {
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
func (l *Loader) cost(p *Piece) int64 {
	return min(l.budget, int64(len(p.matrices)*p.Rows*p.matrices[0].Len(1)*p.dtype.Size()))
}

// deal allocates a piece and hands its bands to the readers.
func (l *Loader) deal(p *Piece) {
	in := p.matrices[0].Len(1)
	p.weights = l.device.NewWeights(p.dtype, len(p.matrices), p.Rows, in)
	p.unfilled.Store(int64(len(p.matrices) * p.Rows))
	rows := max(1, kernels.FillBytes/(in*p.dtype.Size()))
	for matrix := range p.matrices {
		for first := 0; first < p.Rows; first += rows {
			l.bands <- band{p, matrix, first, min(rows, p.Rows-first)}
		}
	}
}

func (l *Loader) fill(b band) {
	if l.Err() != nil {
		return
	}
	const hashedBytes = 4096
	p := b.piece
	w := p.matrices[b.matrix]
	box := tensor.Whole(w.Shape()).With(0, p.FirstRow+b.first, b.rows)
	err := l.device.Fill(p.weights, b.matrix*p.Rows+b.first, b.rows, func(dst []byte) error {
		err := w.Read(box, tensor.BlockOf(dst, p.dtype, box.Size))
		if box.Start[0] == 0 {
			p.hashes[b.matrix] = xxh3.Hash(dst[:min(len(dst), hashedBytes)])
		}
		return err
	})
	if err != nil {
		l.fail(err)
	} else if p.unfilled.Add(-int64(b.rows)) == 0 {
		close(p.ready)
	}
}

// Use waits for a piece, hands it to compute, and gives its room back. After a failure it does nothing.
func (l *Loader) Use(p *Piece, compute func(kernels.Weights)) {
	select {
	case <-p.ready:
		compute(p.weights)
		l.device.FreeWeights(p.weights)
		p.freed.Store(true)
		l.room.Release(l.cost(p))
	case <-l.ctx.Done():
	}
}

// Close stops the readers and frees what was loaded but not used.
func (l *Loader) Close() {
	l.fail(nil)
	close(l.batches)
	l.workers.Wait()
	for _, p := range l.held {
		if !p.freed.Load() {
			l.device.FreeWeights(p.weights)
		}
	}
}
