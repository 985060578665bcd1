package nanotron

import (
	"bytes"
	"context"
	"fmt"
	"maps"
	"slices"
	"strconv"

	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/layouts/internal/padding"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

func (l layout) Open(ctx context.Context, root layouts.Dir, hints layouts.Hints) (*layouts.Checkpoint, error) {
	dir, err := stepDir(root)
	if err != nil {
		return nil, err
	}
	s, copies, warnings, err := readSettings(dir)
	if err != nil {
		return nil, err
	}
	inv, err := takeInventory(ctx, dir)
	if err != nil {
		return nil, err
	}
	c, ofConfig, err := chooseCopy(dir, copies, inv)
	if err != nil {
		return nil, err
	}
	s.model, s.version.doubled = c, inv.doubled
	if err := checkAllExpertsSaved(dir, c, inv); err != nil {
		return nil, err
	}
	spec := c.spec()
	warnings = slices.Concat(warnings, ofConfig, ignoreStoredHead(c, inv), findVocabulary(spec, s, inv, hints))
	pl := placement{config: c, spec: spec}
	values, err := bind(dir, pl, inv)
	if err != nil {
		return nil, err
	}
	m := &model.Model{Spec: spec, Values: values, Padding: padding.Take(values), Config: publishedConfig(spec, c, hints)}
	optimizer := offerOptimizer(dir, s, pl, inv)
	return &layouts.Checkpoint{
		Layout:    l.Name(),
		Grid:      inv.grid,
		Dialect:   dialect(c, s.version, s.vocabMultiple()),
		Iteration: s.step(),
		Optimizer: optimizer,
		Model:     m,
		Tensors:   inv.tensors(),
		Omitted:   append(inv.omitted, vocabularyPadding(m)...),
		Warnings:  warnings,
		Ranks:     ranks{c, inv.weights},
		Native:    s,
	}, nil
}

// stepDir follows latest.txt if there is one, as nanotron does.
func stepDir(root layouts.Dir) (layouts.Dir, error) {
	if !root.Has(latestFile) {
		return root, nil
	}
	text, err := root.ReadFile(latestFile)
	if err != nil {
		return root, err
	}
	text = bytes.TrimSpace(bytes.TrimPrefix(text, []byte("\ufeff")))
	step, err := strconv.Atoi(string(text))
	if err != nil || step < 0 {
		return root, fmt.Errorf("%s holds %q; want the number of a step", root.Path(latestFile), text[:min(len(text), 40)])
	}
	name := strconv.Itoa(step)
	if !root.Has(name) {
		return root, fmt.Errorf("%s names step %d, but %s is missing; give the directory of a step", root.Path(latestFile), step, root.Path(name))
	}
	return root.Sub(name), nil
}

// checkAllExpertsSaved refuses a llamoe that was saved with as many expert ranks as experts. nanotron
// then treats the experts as replicas, and saves only one.
func checkAllExpertsSaved(dir layouts.Dir, c *modelConfig, inv *inventory) error {
	files := inv.weights["model.decoder.0.pp_block."+llamoeUp]
	if !c.Llamoe.Is || len(files) == 0 || inv.grid.EP > 1 {
		return nil
	}
	stored, expert := len(files)*files[0].view.Shape.Elements(), c.Intermediate*c.Hidden
	if saved := stored / expert; stored%expert == 0 && saved < c.Llamoe.Experts {
		return fmt.Errorf("%s: experts were lost at save time: the files hold %d of %d. nanotron saves only expert 0 when "+
			"expert_parallel_size >= moe_num_experts; train with fewer expert ranks than experts", dir.Path("."), saved, c.Llamoe.Experts)
	}
	return nil
}

func bind(dir layouts.Dir, pl placement, inv *inventory) (shard.Values, error) {
	var binder shard.Binder
	left := maps.Clone(inv.weights)
	for p := range pl.parameters() {
		files, e := left[p.name], p.expr()
		delete(left, p.name)
		if len(files) == 0 {
			return nil, fmt.Errorf("%s: %s is missing; want shape %v", dir.Path(weightsDir), p.name, e.Shape())
		}
		stored, err := assemble(p, files, inv.grid)
		if err != nil {
			return nil, err
		}
		if err := binder.Bind(dir.Path(weightsDir), map[string]*shard.Stored{p.name: stored}, []shard.Placement{{Name: p.name, Expr: e}}); err != nil {
			return nil, err
		}
	}
	if names := slices.Sorted(maps.Keys(left)); len(names) > 0 {
		return nil, fmt.Errorf("%v has no place in this architecture (%d such tensors)", left[names[0]][0].view, len(names))
	}
	return binder.Values()
}

// assemble joins a parameter's files by the slices in their metadata, which must cover it exactly.
func assemble(p parameter, files []weightFile, grid layouts.Grid) (*shard.Stored, error) {
	if got, want := files[0].name.shard().of, p.fileName(grid).shard().of; got != want {
		return nil, fmt.Errorf("%v: saved in %d shards, but grid %v has %d", files[0].view, got, grid, want)
	}
	if p.sharing == overTensorRanks && !files[0].name.sharded() {
		return nil, fmt.Errorf("%v: the file's name has no ranks, but nanotron shards this parameter", files[0].view)
	}
	var chunks []shard.Chunk
	for _, file := range files {
		more, err := chunksOf(p, file)
		if err != nil {
			return nil, fmt.Errorf("%v: %w", file.view, err)
		}
		chunks = append(chunks, more...)
	}
	stored, err := shard.NewStored(p.expr().Shape(), chunks)
	if err == nil && len(stored.Chunks()) != len(chunks) {
		err = fmt.Errorf("%v: %s repeats a slice, or has an empty one", files[0].view, pairsKey)
	}
	return stored, err
}

func chunksOf(p parameter, file weightFile) ([]shard.Chunk, error) {
	share, pairs := p.share(file.name.shard())
	if err := share.Err(); err != nil {
		return nil, err
	}
	view, stored := file.view, share
	if p.flipped(file.name) {
		stored = shard.Transpose(share)
	}
	if !view.Shape.Equal(stored.Shape()) {
		return nil, fmt.Errorf("shape %v, want %v", view.Shape, stored.Shape())
	}
	if p.flipped(file.name) {
		view.Shape, view.Strides = share.Shape(), []int{view.Strides[1], view.Strides[0]}
	}
	// nanotron also loads a shard that has no metadata, by its rank.
	if record, ok := file.metadata[pairsKey]; ok {
		var err error
		if pairs, err = recordedPairs(record, file.metadata[shapeKey], view, p.expr().Shape()); err != nil {
			return nil, err
		}
	}
	chunks := make([]shard.Chunk, len(pairs))
	for i, pair := range pairs {
		chunks[i] = shard.Chunk{Box: pair.global, View: view.Slice(pair.local)}
	}
	return chunks, nil
}

// recordedPairs parses a shard's metadata. Its unsharded shape must be want, and its slices must cover the shard.
func recordedPairs(pairsText, shapeText string, view tensor.View, want tensor.Shape) ([]pair, error) {
	shape, err := parseShape(shapeText)
	if err != nil {
		return nil, err
	}
	if !shape.Equal(want) {
		return nil, fmt.Errorf("%s is %v, want %v", shapeKey, shape, want)
	}
	pairs, err := parsePairs(pairsText, view.Shape, shape)
	if err != nil {
		return nil, err
	}
	local := make([]shard.Chunk, len(pairs))
	for i, pair := range pairs {
		local[i] = shard.Chunk{Box: pair.local, View: view.Slice(pair.local)}
	}
	if _, err := shard.NewStored(view.Shape, local); err != nil {
		return nil, fmt.Errorf("%s is %q, which does not cover shape %v once", pairsKey, pairsText, view.Shape)
	}
	return pairs, nil
}
