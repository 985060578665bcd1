package shard

import (
	"cmp"
	"fmt"
	"path"
	"path/filepath"
	"slices"

	"github.com/moeckpt/moeckpt/tensor"
)

// Plan is a conversion worked out from headers alone.
type Plan struct {
	Files []File
	// flows are in the order in which the files first mention their values.
	flows []*flow
}

// A flow is one value and all the places where parts of it go.
type flow struct {
	name    string
	value   Value
	targets []target
}

// A target is a piece of a tensor to be written.
type target struct {
	piece
	file, tensor int32
}

// NewPlan proves that writing the files loses nothing and leaves nothing undefined: each element of
// each value goes somewhere, in a type that holds it, and each element of each file's tensors is
// either padding or written exactly once.
func NewPlan(values Values, files []File) (*Plan, error) {
	if err := checkPaths(files); err != nil {
		return nil, err
	}
	b := planBuilder{values: values, named: make(map[string]*flow, len(values)), literals: map[*param]*flow{}}
	for f, file := range files {
		if err := checkImage(file); err != nil {
			return nil, fmt.Errorf("%s: %w", file.Path, err)
		}
		for t, written := range file.Tensors {
			if err := b.add(written, target{file: int32(f), tensor: int32(t)}); err != nil {
				return nil, fmt.Errorf("%s: %s: %w", file.Path, written.Name, err)
			}
		}
	}
	if err := b.checkNothingLost(); err != nil {
		return nil, err
	}
	return &Plan{Files: files, flows: b.flows}, nil
}

// Size returns the bytes of all files together.
func (p *Plan) Size() int64 {
	var size int64
	for _, file := range p.Files {
		size += file.Image.Size
	}
	return size
}

// Sources lists the stored views that the plan reads.
func (p *Plan) Sources() []tensor.View {
	var views []tensor.View
	for _, f := range p.flows {
		views = append(views, Views(f.value)...)
	}
	return views
}

type planBuilder struct {
	values   Values
	flows    []*flow
	named    map[string]*flow
	literals map[*param]*flow
}

func (b *planBuilder) add(t Tensor, at target) error {
	if t.Expr.err == nil && (t.DType == 0 || !t.Shape.Equal(t.Expr.shape)) {
		return fmt.Errorf("%v of shape %v, but its placement has shape %v", t.DType, t.Shape, t.Expr.shape)
	}
	// The operators cut a tensor into disjoint pieces, so the right count means that each element has one.
	elements := 0
	err := t.Expr.pieces(tensor.Whole(t.Shape), t.Shape.Strides(), func(p piece) error {
		if elements += p.box.Size.Elements(); p.param == nil {
			return nil
		}
		value, err := b.values.checked(p.param)
		if err != nil {
			return err
		}
		if !t.DType.Holds(value.DType()) {
			return fmt.Errorf("%v cannot hold the %v values of %s", t.DType, value.DType(), p.param.name)
		}
		at.piece = p
		f := b.flow(p.param)
		f.targets = append(f.targets, at)
		return nil
	})
	if err == nil && elements != t.Shape.Elements() {
		err = fmt.Errorf("its placement defines %d of %d elements", elements, t.Shape.Elements())
	}
	return err
}

func (b *planBuilder) flow(p *param) *flow {
	if p.literal != nil {
		return flowOf(b, b.literals, p, p)
	}
	return flowOf(b, b.named, p.name, p)
}

func flowOf[K comparable](b *planBuilder, flows map[K]*flow, key K, p *param) *flow {
	if flows[key] == nil {
		flows[key] = &flow{name: p.name, value: b.values.of(p)}
		b.flows = append(b.flows, flows[key])
	}
	return flows[key]
}

func (b *planBuilder) checkNothingLost() error {
	var lost []string
	var boxes []tensor.Box
	for name, value := range b.values {
		boxes = boxes[:0]
		if f := b.named[name]; f != nil {
			for _, t := range f.targets {
				boxes = append(boxes, t.box)
			}
		}
		if _, found := findUncovered(value.Shape(), boxes); found {
			lost = append(lost, name)
		}
	}
	if len(lost) > 0 {
		return fmt.Errorf("the target has no place for all of %s (%d such tensors)", slices.Min(lost), len(lost))
	}
	return nil
}

func checkPaths(files []File) error {
	seen := make(map[string]bool, len(files))
	for _, file := range files {
		if !filepath.IsLocal(file.Path) || path.Clean(file.Path) != file.Path || file.Path == "." {
			return fmt.Errorf("the file name %q does not lie inside the destination", file.Path)
		}
		if seen[file.Path] {
			return fmt.Errorf("two files are named %s", file.Path)
		}
		seen[file.Path] = true
	}
	return nil
}

// checkImage requires the tensors to lie inside the file and apart from each other.
func checkImage(file File) error {
	offsets := file.Image.Offsets
	if len(offsets) != len(file.Tensors) || file.Image.Frame == nil {
		return fmt.Errorf("its image has %d offsets for %d tensors, or no frame", len(offsets), len(file.Tensors))
	}
	order := rowMajor(len(offsets))
	slices.SortFunc(order, func(a, b int) int { return cmp.Compare(offsets[a], offsets[b]) })
	var end int64
	for _, i := range order {
		size := file.Tensors[i].Size()
		if size > 0 && (offsets[i] < end || offsets[i]+size > file.Image.Size) {
			return fmt.Errorf("%s overlaps another tensor or the end of the file", file.Tensors[i].Name)
		}
		end = max(end, offsets[i]+size)
	}
	return nil
}
