package run

import (
	"context"
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/moeckpt/moeckpt/internal/cores"
)

// writeBehindJobs is how many of a worker's jobs may be on their way to storage. Bounding that keeps
// the disk busy from the start, and makes a checkpoint or a stop quick.
const writeBehindJobs = 4

// errWriteBack marks the loss of data that finished jobs had written.
var errWriteBack = errors.New("the disk did not take data")

// A worker runs one job at a time.
type worker struct {
	*writer
	queue dispatcher
	turn  cores.Turn
	// Of the job in hand:
	terms   map[[2]int]uint32 // by file and tensor
	written map[int]extent    // by file
	shared  []sharedRange
	behind  []map[int]extent
}

// A dispatcher hands jobs to the workers, and takes what they make.
type dispatcher interface {
	// eachJob gives one worker jobs until none is left or one fails.
	eachJob(ctx context.Context, do func(job int) error) error
	writeAt(file int, data []byte, offset int64) error
	// finished is given a job's CRC terms, by file and tensor.
	finished(job int, terms map[[2]int]uint32)
}

// direct is the dispatcher for a sink that takes ranges in any order.
type direct struct {
	*writer
	*schedule
}

func (d direct) eachJob(_ context.Context, do func(job int) error) error {
	for job, lane := d.next(nil); lane != nil; job, lane = d.next(lane) {
		if err := do(job); err != nil {
			return err
		}
	}
	return nil
}

func (d direct) writeAt(file int, data []byte, offset int64) error {
	return d.out.WriteAt(d.name(file), data, offset)
}

func (d direct) finished(job int, terms map[[2]int]uint32) { d.commit(job, terms) }

// mapBuffer maps zeros outside Go's heap, where they would let as much garbage again pile up. They
// take memory only as far as they are used.
func mapBuffer(size int) ([]byte, error) {
	buffer, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
	if err != nil {
		return nil, fmt.Errorf("allocating a buffer of %d bytes: %w", size, err)
	}
	preferHugePages(buffer)
	return buffer, nil
}

// work runs jobs until none is left.
func (w *writer) work(ctx context.Context, queue dispatcher, bufferSize int) error {
	buffer, err := mapBuffer(bufferSize)
	if err != nil {
		return err
	}
	defer unix.Munmap(buffer) //nolint:errcheck // it cannot fail for what Mmap returned
	k := &worker{writer: w, queue: queue, terms: map[[2]int]uint32{}}
	mover := w.plan.NewMover(k.write, buffer)
	if _, dry := w.out.(discard); w.Clone && !dry {
		mover.OnCopy(k.share)
	}
	return queue.eachJob(ctx, func(job int) error {
		clear(k.terms)
		k.written = map[int]extent{}
		if err := mover.Run(ctx, k.jobs[job]); err != nil {
			return err
		}
		if err := k.cloneShared(); err != nil {
			return err
		}
		queue.finished(job, k.terms)
		k.report(k.jobs[job].Bytes)
		if err := k.writeBehind(); err != nil {
			return fmt.Errorf("%w: %w", errWriteBack, err)
		}
		return nil
	})
}

func (k *worker) write(file, tensor int, offset int64, data []byte) error {
	return k.queue.writeAt(file, data, k.sum(file, tensor, offset, data))
}

// sum accounts for data of a tensor, and returns its offset in the file.
func (k *worker) sum(file, tensor int, offset int64, data []byte) int64 {
	k.turn.Pass()
	planned, size := &k.plan.Files[file], int64(len(data))
	k.terms[[2]int{file, tensor}] ^= term(data, planned.Tensors[tensor].Size()-offset-size)
	offset += planned.Image.Offsets[tensor]
	e, seen := k.written[file]
	if !seen {
		e.start = offset
	}
	k.written[file] = extent{min(e.start, offset), max(e.end, offset+size)}
	return offset
}

// commit adds a job's terms all at once, so that a job that is cut short can simply run again.
func (w *writer) commit(job int, terms map[[2]int]uint32) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for at, t := range terms {
		w.journal.Terms[at[0]][at[1]] ^= t
		w.dirty[at[0]] = true
	}
	w.journal.markDone(job)
}

func (k *worker) writeBehind() error {
	k.behind = append(k.behind, k.written)
	if err := k.writeBack(k.written, false); err != nil || len(k.behind) <= writeBehindJobs {
		return err
	}
	oldest := k.behind[0]
	k.behind = k.behind[1:]
	return k.writeBack(oldest, true)
}

func (k *worker) writeBack(extents map[int]extent, wait bool) error {
	const worthACall = 64 << 10
	for file, e := range extents {
		if e.end-e.start >= worthACall {
			if err := k.out.WriteBack(k.name(file), e.start, e.end-e.start, wait); err != nil {
				return err
			}
		}
	}
	return nil
}
