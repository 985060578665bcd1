package disk

import (
	"context"
	"fmt"
	"path"
	"slices"

	"github.com/moeckpt/moeckpt/formats/torchzip"
	"github.com/moeckpt/moeckpt/internal/workers"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/cond"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/grid"
)

// ParallelOpens is above the core count, since on network file systems opening is mostly waiting.
const ParallelOpens = 16

// ReadTorch reads the headers of a torch checkpoint.
func ReadTorch(ctx context.Context, dir layouts.Dir) (*Saved, error) {
	directories := namesIn(dir, rankDirName)
	file, root, err := ReadTorchFile(dir, path.Join(directories[0], rankFile))
	if err != nil {
		return nil, err
	}
	a := argsOf(file, root)
	g := grid.Recorded(a)
	a.RefuseKeys()
	for _, key := range []string{"moe_single_grouped_weight", "moe_single_grouped_bias", "mla_down_proj_fusion"} {
		if a.On(key) {
			a.Failf("%s joins a rank's tensors in a form that moeckpt does not read; save it as torch_dist", key)
		}
	}
	if a.Err != nil {
		return nil, a.Err
	}
	ranks, err := expectedRanks(dir, g, directories)
	if err != nil {
		return nil, err
	}
	if err := readRanks(ctx, dir, ranks); err != nil {
		return nil, err
	}
	saved := &Saved{Args: a, Common: root, Iteration: ranks[0].iteration, TP: g.TP, Stages: make([][]*Rank, g.PP)}
	for _, r := range ranks {
		saved.Stages[r.Stage] = append(saved.Stages[r.Stage], r.Rank)
		saved.Tensors, saved.Omitted = append(saved.Tensors, r.tensors...), append(saved.Omitted, r.omitted...)
	}
	saved.Omitted.addFiles(dir, ".", rankDirName.MatchString)
	return saved, nil
}

// ReadTorchFile returns the full name and the contents of a file that a rank saved.
func ReadTorchFile(dir layouts.Dir, name string) (file string, root any, err error) {
	f, err := openSaved(dir, name)
	if err != nil {
		return "", nil, err
	}
	root, err = torchzip.Read(f)
	return f.Name(), root, err
}

// expectedRanks lists, stage by stage, the ranks that Megatron saves on this grid. Other ranks'
// directories are copies, and are listed if every stage has them.
func expectedRanks(dir layouts.Dir, g grid.Grid, directories []string) ([]*rankReader, error) {
	sizes := layouts.Grid{TP: g.TP, PP: g.PP, EP: g.EP, ETP: g.ETP}
	if g.StageSize() > grid.MaxRanks/g.PP {
		return nil, fmt.Errorf("%s: the args say %v, which is over %d ranks", dir.Path("."), sizes, grid.MaxRanks)
	}
	unclaimed := map[string]bool{}
	for _, name := range directories {
		unclaimed[name] = true
	}
	var ranks []grid.Rank
	owners := map[string]bool{}
	for i, r := range g.Ranks() {
		name, saves := g.Directory(0, r), i < max(g.TP, g.ETP*g.EP)
		if owners[name] && saves {
			return nil, fmt.Errorf("%s: on %v ranks with different parts of the experts overwrote this file, so weights were lost at save time; "+
				"save again with --ckpt-format torch_dist", dir.Path(name), sizes)
		}
		if !owners[name] && (saves || unclaimed[name]) {
			ranks = append(ranks, r)
		}
		owners[name] = true
	}
	var saved []*rankReader
	for stage := range g.PP {
		for i, r := range ranks {
			name := g.Directory(stage, r)
			if !unclaimed[name] {
				cause := cond.Pick(i >= g.ETP*g.EP && i < g.TP, "Megatron up to 0.17 never saved this rank, so its weights are lost", copyFromNode)
				return nil, fmt.Errorf("%s is missing, and %v needs it; %s", dir.Path(name), sizes, cause)
			}
			delete(unclaimed, name)
			saved = append(saved, &rankReader{Rank: &Rank{Rank: r, Stage: stage}, directory: name})
		}
	}
	if i := slices.IndexFunc(directories, func(name string) bool { return unclaimed[name] }); i >= 0 {
		return nil, fmt.Errorf("%s is no rank of %v, which the args record; move it away if another run left it", dir.Path(directories[i]), sizes)
	}
	return saved, nil
}

// readRanks reads the headers of all ranks, which must come from one save.
func readRanks(ctx context.Context, dir layouts.Dir, saved []*rankReader) error {
	if err := workers.Each(ctx, ParallelOpens, len(saved), func(i int) error { return saved[i].read(dir) }); err != nil {
		return err
	}
	for _, r := range saved {
		switch first := saved[0]; {
		case r.iteration != first.iteration:
			return fmt.Errorf("%s is of iteration %d, but %s of %d; all ranks must come from one save", r.File, r.iteration, first.File, first.iteration)
		case len(r.Chunks) != len(first.Chunks):
			return fmt.Errorf("%s has %d virtual stages, but %s has %d", r.File, len(r.Chunks), first.File, len(first.Chunks))
		}
	}
	return nil
}
