// Package loader streams weights to a device, ahead of the forward pass that uses them.
//
// Stored bytes go up as they are, each only once. The device unpacks them into the matrices that the ranks
// multiply by, and compares them as the placements say while it has them. What a device cannot compute from
// stored bytes, or what does not fit its budget, is computed on the host.
package loader

import (
	"context"
	"errors"
	"sync"

	"golang.org/x/sync/semaphore"

	"github.com/moeckpt/moeckpt/internal/crash"
	"github.com/moeckpt/moeckpt/internal/region"
	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/tensor"
	"github.com/moeckpt/moeckpt/verify/internal/rankview"
)

const (
	// piecesInBudget is how many of the largest pieces fit in the budget: enough for some to be read
	// while others are multiplied, or wait to be compared.
	piecesInBudget = 8
	mostPieceBytes = 256 << 20
)

var errOutOfOrder = errors.New("internal error: weights were used in another order than they were loaded")

// Loader streams weights to a device under a budget.
//
// Pieces get their room in the order in which they were planned, and each waits for what earlier
// ones give back. So every piece must be used, once, and in that order.
type Loader struct {
	device kernels.Device
	// regions is the device too, if it can unpack.
	regions region.Device
	// Loads share capacity bytes of room. The rest of the budget is for the piece that has been unpacked.
	capacity, pieceBytes int64
	room                 *semaphore.Weighted

	planned []*Piece
	// started has the pieces that are to be used next, in order.
	started []*Piece
	batches chan *batch
	bands   chan band
	workers sync.WaitGroup
	// held lists the loads that may be on the device. It belongs to dispatch until Close.
	held []*load
	// results has a row for each comparison of the batch in use.
	results kernels.Matrix

	ctx  context.Context
	fail context.CancelCauseFunc
}

// New starts so many readers. They stop when ctx ends, or on Close.
func New(ctx context.Context, device kernels.Device, budget int64, jobs int) *Loader {
	l := &Loader{device: device, pieceBytes: min(budget/piecesInBudget, mostPieceBytes), batches: make(chan *batch, 2), bands: make(chan band, jobs)}
	l.regions, _ = device.(region.Device)
	l.capacity = budget - l.pieceBytes
	l.room = semaphore.NewWeighted(l.capacity)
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

// PieceBytes returns the size of the largest pieces.
func (l *Loader) PieceBytes() int { return int(l.pieceBytes) }

// Plan cuts a stack of matrices of one shape into pieces, and queues them. side is 0 or 1, for the checkpoint
// that they are from. As they are used, hashes receives a hash of the first bytes of each matrix.
func (l *Loader) Plan(side int, matrices []rankview.Weight, hashes []uint64) []*Piece {
	dtype := deviceType(matrices)
	out, in := matrices[0].Len(0), matrices[0].Len(1)
	rows := max(1, l.PieceBytes()/max(1, in*dtype.Size()))
	together := max(1, rows/max(1, out))
	var pieces []*Piece
	for first := 0; first < len(matrices); first += together {
		end := min(first+together, len(matrices))
		for row := 0; row < out && in > 0; row += rows {
			pieces = append(pieces, &Piece{
				First: first, FirstRow: row, Rows: min(rows, out-row),
				side: side, matrices: matrices[first:end], dtype: dtype, hashes: hashes[first:end],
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

// batch is the pieces between two calls of Start.
type batch struct {
	comparisons []*Comparison
	last        *Piece
	// scheduled is closed once it has its loads, and its pieces know theirs.
	scheduled chan struct{}
	loads     []*load
}

// Start begins to load what has been planned. At most two such batches may be waiting for use.
// Those of the comparisons that can share the batch's bytes have their results once its last piece has been used.
func (l *Loader) Start(comparisons []*Comparison) {
	if l.Err() != nil || len(l.planned) == 0 {
		return
	}
	pieces := l.planned
	b := &batch{comparisons: comparisons, last: pieces[len(pieces)-1], scheduled: make(chan struct{})}
	for _, p := range pieces {
		p.batch = b
	}
	l.planned, l.started = nil, append(l.started, pieces...)
	l.workers.Go(func() {
		defer crash.Catch()
		b.loads = l.schedule(pieces, comparisons)
		close(b.scheduled)
	})
	select {
	case l.batches <- b:
	case <-l.ctx.Done():
	}
}

// Use waits for a piece, hands it to compute, makes the comparisons that were waiting for its bytes, and
// gives back the room of all that is no longer needed. After a failure it does nothing.
func (l *Loader) Use(p *Piece, compute func(kernels.Weights)) {
	if len(l.started) == 0 || l.started[0] != p { // A skipped piece's comparisons would count as made.
		l.fail(errOutOfOrder)
	}
	if l.Err() != nil {
		return
	}
	l.started[0], l.started = nil, l.started[1:]
	if <-p.batch.scheduled; !l.await(p.load) {
		return
	}
	p.hash()
	if w := p.shape(); p.parts == nil {
		w.Memory = p.load.Memory
		compute(w)
	} else {
		w = l.device.NewWeights(w.DType, w.Count, w.Out, w.In)
		l.regions.Unpack(w, p.parts)
		compute(w)
		l.device.FreeWeights(w)
	}
	if p.onHost {
		l.free(p.load)
	}
	for _, m := range p.matches {
		if !l.match(m, p.batch) {
			return
		}
	}
	for _, done := range p.frees {
		l.free(done)
	}
	if p == p.batch.last {
		l.settle(p.batch.comparisons)
	}
}

// Close stops the readers and frees what was loaded but not used.
func (l *Loader) Close() {
	l.fail(nil)
	close(l.batches)
	l.workers.Wait()
	for _, held := range l.held {
		l.free(held)
	}
	l.device.Free(l.results)
}
