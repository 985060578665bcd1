// Package megatron owns the checkpoints of Megatron-LM and of its dialect MindSpeed-LLM: finding
// them, their args in and out, where each parameter sits, and how their ranks read what is stored.
//
// One statement of placement (place.go) serves the three layouts in both directions. A torch
// checkpoint is that statement once for each rank; a torch_dist checkpoint is the statement for a
// grid of one, cut into chunks. The ranks' view (ranks.go) says the same things again, on purpose.
package megatron

import (
	"context"
	"strings"

	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
)

// The layouts. Each opens all three kinds of checkpoint, and says in Checkpoint.Layout which it found.
var (
	// Torch is --ckpt-format torch: a directory for each rank.
	Torch layouts.Layout = &layout{kindTorch, place}
	// Dist is --ckpt-format torch_dist: global tensors in chunks, which load on any grid.
	Dist layouts.Layout = &layout{kindDist, place}
	// MindSpeed is MindSpeed-LLM's dialect of Torch, which has zero experts.
	MindSpeed layouts.Layout = &layout{kindMindSpeed, place}
)

// kind is the name of one of the layouts.
type kind string

const (
	kindTorch     kind = "megatron"
	kindDist      kind = "megatron-dist"
	kindMindSpeed kind = "mindspeed"
)

// framework is what messages call the program that loads a checkpoint.
func (k kind) framework() string {
	if k == kindMindSpeed {
		return "MindSpeed"
	}
	return "Megatron"
}

type layout struct {
	kind  kind
	place func(site) []shard.Placement
}

func (l *layout) Name() string { return string(l.kind) }

func (l *layout) Traits() layouts.Traits { return layouts.Traits{ZeroExperts: l.kind == kindMindSpeed} }

func (l *layout) Detect(dir layouts.Dir) bool {
	iteration, err := findIteration(dir)
	if err != nil {
		// Open explains what is wrong.
		return l.kind == kindTorch && (dir.Has(trackerFile) || len(iterationsIn(dir)) > 0)
	}
	return isDist(iteration) == (l.kind == kindDist)
}

func (l *layout) Open(ctx context.Context, dir layouts.Dir, hints layouts.Hints) (*layouts.Checkpoint, error) {
	iteration, err := findIteration(dir)
	if err != nil {
		return nil, err
	}
	var c *layouts.Checkpoint
	if isDist(iteration) {
		c, err = l.openDist(iteration, hints)
	} else {
		c, err = l.openTorch(ctx, iteration, hints)
	}
	if err != nil {
		return nil, err
	}
	nameFP8State(c.Omitted, nativeOf(c).args)
	c.Assets, err = tokenizerFiles(iteration.Sub("tokenizer"))
	return c, err
}

func (l *layout) Place(m *model.Model, target layouts.Target) (*layouts.Output, error) {
	p, err := newPlan(l.kind, m, target)
	if err != nil {
		return nil, err
	}
	write := l.torchFiles
	if l.kind == kindDist {
		write = l.distFiles
	}
	files, err := write(p)
	if err != nil {
		return nil, err
	}
	tracker, _ := l.kind.iteration()
	dialect := p.dialect.public()
	dialect.VocabPadding = strings.ToLower(target.Dialect.VocabPadding)
	return &layouts.Output{
		Grid:     p.grid.public(),
		Dialect:  dialect,
		Files:    append(files, shard.TextFile(flagsFile, p.flagsText()), shard.TextFile(trackerFile, []byte(tracker))),
		Extra:    p.fill.Values,
		Marker:   trackerFile,
		Aside:    m.Carried,
		Note:     noteFor(m.Spec),
		Lossy:    p.lossy,
		Warnings: p.warnings,
	}, nil
}

// native is what a checkpoint hands on to the one written from it.
type native struct {
	dialect dialect
	grid    grid
	args    *args
}
