package run

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/moeckpt/moeckpt/internal/store"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// cloning is a run's attempt to share the source's blocks. The first failure ends it.
type cloning struct {
	failed atomic.Bool
	once   sync.Once
	// noRoom is set if the output does not fit without sharing.
	noRoom error
	bytes  atomic.Int64
}

// A sharedRange of an output has been checksummed from its source, and is not yet written.
type sharedRange struct {
	file         int
	offset, size int64
	source       *store.File
	at           int64
}

// roomNeeded returns how much space the output takes, if all goes well.
func (r *runner) roomNeeded() int64 {
	switch {
	case r.Sparse:
		return 0
	case r.Clone:
		return r.plan.Size() - r.plan.Cloneable()
	}
	return r.plan.Size()
}

// share is the shard.CopySink. It joins what a job copies into long ranges, since each call leaves an
// extent, and a block at either end that cannot be shared.
func (k *worker) share(file, tensor int, offset int64, data []byte, source tensor.File, at int64) error {
	next := sharedRange{file: file, offset: k.plan.Files[file].Image.Offsets[tensor] + offset, size: int64(len(data)), at: at}
	if next.source, _ = source.(*store.File); next.source == nil || k.cloning.failed.Load() || (next.offset-at)%shard.CloneBlock != 0 {
		return k.write(file, tensor, offset, data)
	}
	for i := range k.shared {
		if s := &k.shared[i]; s.file == file && s.source == next.source && s.offset+s.size == next.offset && s.at+s.size == at {
			k.sum(file, tensor, offset, data)
			s.size += next.size
			return nil
		}
	}
	if next.size < shard.MinCloneBytes {
		return k.write(file, tensor, offset, data)
	}
	k.sum(file, tensor, offset, data)
	k.shared = append(k.shared, next)
	return nil
}

// cloneShared writes the ranges of the job in hand: their whole blocks by cloning, and the rest as copies.
func (k *worker) cloneShared() error {
	for _, s := range k.shared {
		head := -s.offset & (shard.CloneBlock - 1)
		body := (s.size - head) &^ (shard.CloneBlock - 1)
		if cloned, err := k.clone(s, head, body); err != nil {
			return err
		} else if !cloned {
			body = 0
		}
		if err := store.InOrder(func() error { return k.copyRange(s, 0, head) }, func() error { return k.copyRange(s, head+body, s.size) }); err != nil {
			return err
		}
	}
	k.shared = k.shared[:0]
	return nil
}

func (k *worker) clone(s sharedRange, start, size int64) (cloned bool, err error) {
	c := &k.cloning
	if c.failed.Load() {
		return false, c.noRoom
	}
	why := errors.New("the destination is no local file system")
	if cloner, ok := k.out.(store.Cloner); ok {
		if why = cloner.Clone(k.name(s.file), s.offset+start, size, s.source, s.at+start); why == nil {
			c.bytes.Add(size)
			return true, nil
		}
	}
	c.once.Do(func() {
		k.Warn(fmt.Sprintf("--reflink: the blocks of %s cannot be shared (%v), so the data is copied; sharing needs both sides on one XFS or Btrfs", s.source.Name(), why))
		c.noRoom = k.sink.Check(k.plan.Size())
		c.failed.Store(true)
	})
	return false, c.noRoom
}

// copyRange reads part of a range again, and writes it.
func (k *worker) copyRange(s sharedRange, start, end int64) error {
	const most = 512 << 10
	for buffer := make([]byte, min(end-start, most)); start < end; start += most {
		data := buffer[:min(end-start, most)]
		if _, err := s.source.ReadAt(data, s.at+start); err != nil {
			return err
		}
		if err := k.queue.writeAt(s.file, data, s.offset+start); err != nil {
			return err
		}
	}
	return nil
}
