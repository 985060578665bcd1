package shard_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/moeckpt/moeckpt/formats"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// A dense is an expression beside its value, worked out element by element with no strides.
type dense struct {
	expr   shard.Expr
	shape  tensor.Shape
	labels []uint32
}

func build(e shard.Expr, at func(index []int) uint32) dense {
	d := dense{expr: e, shape: e.Shape()}
	index := make([]int, len(d.shape))
	for flat := range d.shape.Elements() {
		for axis, size := range slices.Backward(d.shape) {
			index[axis], flat = flat%size, flat/size
		}
		d.labels = append(d.labels, at(index))
	}
	return d
}

func (d dense) at(index []int) uint32 {
	flat := 0
	for axis, size := range d.shape {
		flat = flat*size + index[axis]
	}
	return d.labels[flat]
}

// labelled returns a parameter whose elements all differ from each other and from zero.
func labelled(id int, shape ...int) dense {
	next := uint32(id) << 24
	return build(shard.Param(fmt.Sprint("p", id), shape), func([]int) uint32 { next++; return next })
}

func slice(d dense, axis, start, size int) dense {
	return build(shard.Slice(d.expr, axis, start, size), func(i []int) uint32 { i[axis] += start; return d.at(i) })
}

func pad(d dense, axis, size int) dense {
	return build(shard.Pad(d.expr, axis, size), func(i []int) uint32 {
		if i[axis] >= d.shape[axis] {
			return 0
		}
		return d.at(i)
	})
}

func concat(axis int, a, b dense) dense {
	return build(shard.Concat(axis, a.expr, b.expr), func(i []int) uint32 {
		if i[axis] < a.shape[axis] {
			return a.at(i)
		}
		i[axis] -= a.shape[axis]
		return b.at(i)
	})
}

func stack(a, b dense) dense {
	return build(shard.Stack(a.expr, b.expr), func(i []int) uint32 { return []dense{a, b}[i[0]].at(i[1:]) })
}

func interleave(axis int, a, b dense) dense {
	return build(shard.Interleave(axis, a.expr, b.expr), func(i []int) uint32 {
		from := []dense{a, b}[i[axis]%2]
		i[axis] /= 2
		return from.at(i)
	})
}

func transpose(d dense) dense {
	return build(shard.Transpose(d.expr), func(i []int) uint32 {
		i[len(i)-1], i[len(i)-2] = i[len(i)-2], i[len(i)-1]
		return d.at(i)
	})
}

func (d dense) bytes() []byte {
	data, _ := binary.Append([]byte{}, binary.LittleEndian, d.labels)
	return data
}

// randomLayout places all of some parameters of one shape, with random operators.
func randomLayout(r *rand.Rand, params []dense) []dense {
	tensors := slices.Clone(params)
	for len(tensors) > 1 && r.IntN(4) > 0 {
		axis, turn, kind := r.IntN(len(tensors[0].shape)), r.IntN(2) == 0, r.IntN(3)
		var joined []dense
		for pair := range slices.Chunk(tensors, 2) {
			var d dense
			switch kind {
			case 0:
				d = concat(axis, pair[0], pair[1])
			case 1:
				d = interleave(axis, pair[0], pair[1])
			default:
				d = stack(pair[0], pair[1])
			}
			if turn {
				d = transpose(d)
			}
			joined = append(joined, d)
		}
		tensors = joined
	}
	var placed []dense
	for _, d := range tensors {
		axis := r.IntN(len(d.shape))
		if r.IntN(3) == 0 {
			d = pad(d, axis, d.shape[axis]+r.IntN(4))
		}
		cut := r.IntN(d.shape[axis] + 1)
		for _, part := range []dense{slice(d, axis, 0, cut), slice(d, axis, cut, d.shape[axis]-cut)} {
			if r.IntN(4) == 0 {
				part = transpose(part)
			}
			if r.IntN(4) == 0 {
				part.shape = tensor.Shape{len(part.labels)}
				part.expr = shard.Reshape(part.expr, part.shape)
			}
			if placed = append(placed, part); r.IntN(5) == 0 {
				placed = append(placed, part)
			}
		}
	}
	return placed
}

// memoryFile counts what is read from it.
type memoryFile struct {
	*bytes.Reader
	calls, read int
}

func (f *memoryFile) Name() string { return "memory" }

func (f *memoryFile) ReadAt(data []byte, offset int64) (int, error) {
	f.calls, f.read = f.calls+1, f.read+len(data)
	return f.Reader.ReadAt(data, offset)
}

func viewOf(name string, dtype tensor.DType, shape tensor.Shape, data []byte) tensor.View {
	file := &memoryFile{Reader: bytes.NewReader(data)}
	return tensor.View{Info: tensor.Info{Name: name, DType: dtype, Shape: shape}, File: file, Strides: shape.Strides()}
}

func placementsOf(layout []dense) []shard.Placement {
	var placements []shard.Placement
	for i, d := range layout {
		placements = append(placements, shard.Placement{Name: fmt.Sprint("t", i), Expr: d.expr, DType: tensor.U32})
	}
	return placements
}

// store returns the values that a layout holds, and its files.
func store(t testing.TB, layout []dense) (shard.Values, []*memoryFile) {
	t.Helper()
	tensors, placements := map[string]*shard.Stored{}, placementsOf(layout)
	var files []*memoryFile
	for i, d := range layout {
		view := viewOf(placements[i].Name, tensor.U32, d.shape, d.bytes())
		tensors[view.Name], files = shard.StoredView(view), append(files, view.File.(*memoryFile))
	}
	var binder shard.Binder
	if err := binder.Bind("memory", tensors, placements); err != nil {
		t.Fatal(err)
	}
	values, err := binder.Values()
	if err != nil {
		t.Fatal(err)
	}
	return values, files
}

func bareImage(tensors []tensor.Info) (formats.Image, error) {
	return formats.Image{Size: tensors[0].Size(), Offsets: []int64{0}, Frame: func([]uint32) []formats.Patch { return nil }}, nil
}

// planFor plans a file for each placement.
func planFor(values shard.Values, placements []shard.Placement) (*shard.Plan, error) {
	var files []shard.File
	for _, p := range placements {
		file, err := values.File(p.Name, []shard.Placement{p}, bareImage)
		if err != nil {
			return nil, err
		}
		files = append(files, file)
	}
	return shard.NewPlan(values, files)
}

// execute returns each placement's bytes and the number of writes. No byte may be written twice, or outside
// its job's extents.
func execute(t testing.TB, values shard.Values, placements []shard.Placement, bandBytes int) (outputs [][]byte, calls int) {
	t.Helper()
	plan, err := planFor(values, placements)
	if err != nil {
		t.Fatal(err)
	}
	return runJobs(t, plan, plan.Jobs(allFiles, bandBytes))
}

func allFiles(int) bool { return true }

func runJobs(t testing.TB, plan *shard.Plan, jobs []shard.Job) (outputs [][]byte, calls int) {
	t.Helper()
	var extents []shard.Extent
	var written [][]bool
	for _, file := range plan.Files {
		outputs, written = append(outputs, make([]byte, file.Image.Size)), append(written, make([]bool, file.Image.Size))
	}
	var bytesLeft int64
	mover := plan.NewMover(func(file, _ int, offset int64, data []byte) error {
		seen := written[file][offset:][:len(data)]
		if slices.Contains(seen, true) {
			return fmt.Errorf("file %d: bytes from %d are written twice", file, offset)
		}
		if !slices.ContainsFunc(extents, func(e shard.Extent) bool { return e.File == file && e.Start <= offset && offset < e.End }) {
			return fmt.Errorf("file %d: byte %d lies outside the job's extents", file, offset)
		}
		for i := range seen {
			seen[i] = true
		}
		calls, bytesLeft = calls+1, bytesLeft-int64(copy(outputs[file][offset:], data))
		return nil
	}, nil)
	for _, job := range jobs {
		bytesLeft, extents = job.Bytes, plan.Extents(job)
		if err := mover.Run(context.Background(), job); err != nil || bytesLeft != 0 {
			t.Fatalf("a job of %d bytes left %d unwritten: %v", job.Bytes, bytesLeft, err)
		}
	}
	return outputs, calls
}
