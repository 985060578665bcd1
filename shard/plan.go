package shard

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"path"
	"path/filepath"
	"slices"

	"github.com/moeckpt/moeckpt/internal/cores"
	"github.com/moeckpt/moeckpt/internal/lists"
	"github.com/moeckpt/moeckpt/internal/workers"
	"github.com/moeckpt/moeckpt/tensor"
)

// Plan is a conversion worked out from headers alone.
type Plan struct {
	Files []File
	// flows are in the order in which the files first mention their values.
	flows   []*flow
	traffic traffic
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
	byFile, err := inParallel(len(files), func(i int) ([]target, error) {
		targets, err := values.targetsIn(files[i], i)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", files[i].Path, err)
		}
		return targets, nil
	})
	if err != nil {
		return nil, err
	}
	b := planBuilder{values: values, named: make(map[string]*flow, len(values)), literals: map[*param]*flow{}}
	for i, targets := range byFile {
		for _, t := range targets {
			f := b.flow(t.param)
			f.targets = append(f.targets, t)
		}
		byFile[i] = nil // A large plan should not be in memory twice.
	}
	if err := b.checkNothingLost(); err != nil {
		return nil, err
	}
	return &Plan{Files: files, flows: b.flows, traffic: make(traffic, len(files))}, nil
}

func inParallel[R any](n int, do func(i int) (R, error)) ([]R, error) {
	return workers.Collect(context.Background(), cores.Count(), n, do)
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

// targetsIn returns the pieces of the file with the given index, but not its padding.
func (vs Values) targetsIn(file File, index int) (targets []target, err error) {
	if err := checkImage(file); err != nil {
		return nil, err
	}
	targets = make([]target, 0, len(file.Tensors))
	for i, t := range file.Tensors {
		if err := vs.eachPiece(t, func(p piece) { targets = append(targets, target{p, int32(index), int32(i)}) }); err != nil {
			return nil, fmt.Errorf("%s: %w", t.Name, err)
		}
	}
	return targets, nil
}

func (vs Values) eachPiece(t Tensor, yield func(piece)) error {
	if t.Expr.err == nil && (t.DType == 0 || !t.Shape.Equal(t.Expr.shape)) {
		return fmt.Errorf("%v of shape %v, but its placement has shape %v", t.DType, t.Shape, t.Expr.shape)
	}
	// The operators cut a tensor into disjoint pieces, so the right count means that each element has one.
	elements := 0
	err := t.Expr.pieces(tensor.Whole(t.Shape), t.Shape.Strides(), func(p piece) error {
		if elements += p.box.Size.Elements(); p.param == nil {
			return nil
		}
		value, err := vs.checked(p.param)
		if err != nil {
			return err
		}
		if !t.DType.Holds(value.DType()) {
			return fmt.Errorf("%v cannot hold the %v values of %s", t.DType, value.DType(), p.param.name)
		}
		yield(p)
		return nil
	})
	if err == nil && elements != t.Shape.Elements() {
		err = fmt.Errorf("its placement defines %d of %d elements", elements, t.Shape.Elements())
	}
	return err
}

type planBuilder struct {
	values   Values
	flows    []*flow
	named    map[string]*flow
	literals map[*param]*flow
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
	names := slices.AppendSeq(make([]string, 0, len(b.values)), maps.Keys(b.values))
	hasGap, _ := inParallel(len(names), func(i int) (bool, error) { return b.hasGap(names[i]), nil })
	var lost []string
	for i, name := range names {
		if hasGap[i] {
			lost = append(lost, name)
		}
	}
	if len(lost) > 0 {
		return fmt.Errorf("the target has no place for all of %s (%d such tensors)", slices.Min(lost), len(lost))
	}
	return nil
}

// hasGap reports whether some element of a value goes to no target.
func (b *planBuilder) hasGap(name string) bool {
	var boxes []tensor.Box
	if f := b.named[name]; f != nil {
		boxes = lists.Convert(f.targets, func(t target) tensor.Box { return t.box })
	}
	_, found := findUncovered(b.values[name].Shape(), boxes)
	return found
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
