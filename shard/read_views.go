package shard

import (
	"errors"
	"fmt"
	"io"

	"github.com/moeckpt/moeckpt/internal/store"
	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/tensor"
)

func readAt(view tensor.View, data []byte, offset int64) error {
	n, err := view.File.ReadAt(data, offset)
	if errors.Is(err, io.EOF) && n == len(data) {
		return nil
	}
	return readError(view, err, offset+int64(len(data)))
}

// readError words the error, if any, of a read that was to reach end.
func readError(view tensor.View, err error, end int64) error {
	switch {
	case errors.Is(err, io.EOF):
		return fmt.Errorf("%v: the file ends before byte %d", view, end)
	case err != nil:
		return fmt.Errorf("%v: %w", view, err)
	}
	return nil
}

// readViews brings views into memory in their stored type and order.
func readViews(views []tensor.View, memory *arena) ([]tensor.Block, error) {
	blocks := make([]tensor.Block, len(views))
	var slow []store.Read
	for _, indices := range partition(len(views), func(i int) tensor.File { return views[i].File }) {
		for _, s := range slabsOf(views, indices, false) {
			buffer, view := memory.take(s.size()), views[s.members[0].index]
			if store.IsSlow(view.File) {
				_ = s.each(buffer, func(data []byte, offset int64) error {
					slow = append(slow, store.Read{File: view.File, Offset: offset, Data: data})
					return nil
				})
			} else if err := readSlab(view, s, buffer); err != nil {
				return nil, err
			}
			for _, m := range s.members {
				blocks[m.index] = m.block(views[m.index], buffer)
			}
		}
	}
	if slow == nil {
		return blocks, nil
	}
	return blocks, store.ReadAll(slow)
}

// readSlab reads a slab of a view's file into its buffer.
func readSlab(view tensor.View, s slab, buffer []byte) error {
	file, pooled := view.File.(*store.File)
	last := len(s.repeats) - 1
	if !pooled || last < 0 || s.repeats[last].pitch < s.run {
		return s.each(buffer, func(data []byte, offset int64) error { return readAt(view, data, offset) })
	}
	inner := s.repeats[last]
	outer := slab{offset: s.offset, run: s.run * inner.count, repeats: s.repeats[:last]}
	return outer.each(buffer, func(data []byte, offset int64) error {
		runs := store.Runs{Offset: offset, Length: int64(s.run), Pitch: int64(inner.pitch), Data: data}
		return readError(view, file.ReadRuns(runs), runs.End())
	})
}

// partition groups the indices below n by key, in the order in which the keys first appear.
func partition[K comparable](n int, key func(int) K) [][]int {
	var groups [][]int
	position := map[K]int{}
	for i := range n {
		at, seen := position[key(i)]
		if !seen {
			at, groups = len(groups), append(groups, nil)
			position[key(i)] = at
		}
		groups[at] = append(groups[at], i)
	}
	return groups
}

// readView reads straight into dst where that needs no rearranging, and else through a small buffer.
func readView(view tensor.View, dst tensor.Block) error {
	if view.DType == dst.DType && packedAlike(view.Shape, view.Strides, dst.Strides) {
		return readAt(view, dst.Bytes(), view.Offset)
	}
	memory := scratch.Get().(*arena)
	defer scratch.Put(memory)
	window := windowBytes
	if store.IsSlow(view.File) {
		window = store.RequestBytes / 2
	}
	band := bandShape(view.Shape, outerFirst(view.Shape, view.Strides), window/view.DType.Size())
	for box := range tiles(tensor.Whole(view.Shape), band) {
		memory.reset()
		blocks, err := readViews([]tensor.View{view.Slice(box)}, memory)
		if err != nil {
			return err
		}
		if err := kernels.Copy(dst.Slice(box), blocks[0]); err != nil {
			return fmt.Errorf("%v: %w", view, err)
		}
	}
	return nil
}

// readThrough passes a box of v to use, as dtype, a window at a time and in the order in which it is stored.
func readThrough(v Value, dtype tensor.DType, box tensor.Box, use func(tensor.Box, tensor.Block) error) error {
	memory := scratch.Get().(*arena)
	defer scratch.Put(memory)
	order := storedOrder(v)
	for part := range tiles(box, bandShape(box.Size, order, windowBytes/dtype.Size())) {
		memory.reset()
		block := memory.block(dtype, part.Size, order)
		if err := v.Read(part, block); err != nil {
			return err
		}
		if err := use(part, block); err != nil {
			return err
		}
	}
	return nil
}

func rowMajor(rank int) []int {
	order := make([]int, rank)
	for axis := range order {
		order[axis] = axis
	}
	return order
}
