package megatron

import (
	"context"
	"fmt"
	"path"
	"slices"
	"strings"

	"golang.org/x/sync/errgroup"

	"github.com/moeckpt/moeckpt/formats/torchzip"
	"github.com/moeckpt/moeckpt/internal/crash"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/shard"
)

// parallelOpens is above the core count, since on network file systems opening is mostly waiting.
const parallelOpens = 16

func (l *layout) openTorch(ctx context.Context, dir layouts.Dir, hints layouts.Hints) (*layouts.Checkpoint, error) {
	directories := namesIn(dir, rankDirName)
	file, root, err := readTorchFile(dir, path.Join(directories[0], rankFile))
	if err != nil {
		return nil, err
	}
	a := argsOf(file, root)
	g := a.grid()
	a.refuseKeys()
	for _, key := range []string{"moe_single_grouped_weight", "moe_single_grouped_bias", "mla_down_proj_fusion"} {
		if a.on(key) {
			a.failf("%s joins a rank's tensors in a form that moeckpt does not read; save it as torch_dist", key)
		}
	}
	if a.err != nil {
		return nil, a.err
	}
	saved, err := expectedRanks(dir, g, directories)
	if err != nil {
		return nil, err
	}
	if err := readRanks(ctx, dir, saved); err != nil {
		return nil, err
	}
	stages := slices.Collect(slices.Chunk(saved, len(saved)/g.pp))
	c, err := l.bindTorch(a, g, stages, hints)
	if err == nil {
		(*omissions)(&c.Omitted).addFiles(dir, ".", rankDirName.MatchString)
	}
	return c, err
}

func readTorchFile(dir layouts.Dir, name string) (file string, root any, err error) {
	f, err := openSaved(dir, name)
	if err != nil {
		return "", nil, err
	}
	root, err = torchzip.Read(f)
	return f.Name(), root, err
}

// expectedRanks lists, stage by stage, the ranks that Megatron saves on this grid. Other ranks'
// directories are copies, and are listed if every stage has them.
func expectedRanks(dir layouts.Dir, g grid, directories []string) ([]*savedRank, error) {
	sizes := layouts.Grid{TP: g.tp, PP: g.pp, EP: g.ep, ETP: g.etp}
	if g.stageSize() > maxRanks/g.pp {
		return nil, fmt.Errorf("%s: the args say %v, which is over %d ranks", dir.Path("."), sizes, maxRanks)
	}
	unclaimed := map[string]bool{}
	for _, name := range directories {
		unclaimed[name] = true
	}
	var ranks []rank
	owners := map[string]bool{}
	for i, r := range g.ranks() {
		name, saves := g.directory(0, r), i < max(g.tp, g.etp*g.ep)
		if owners[name] && saves {
			return nil, fmt.Errorf("%s: on %v ranks with different parts of the experts overwrote this file, so weights were lost at save time; "+
				"save again with --ckpt-format torch_dist", dir.Path(name), sizes)
		}
		if !owners[name] && (saves || unclaimed[name]) {
			ranks = append(ranks, r)
		}
		owners[name] = true
	}
	var saved []*savedRank
	for stage := range g.pp {
		for i, r := range ranks {
			name := g.directory(stage, r)
			if !unclaimed[name] {
				cause := pick(i >= g.etp*g.ep && i < g.tp, "Megatron up to 0.17 never saved this rank, so its weights are lost", copyFromNode)
				return nil, fmt.Errorf("%s is missing, and %v needs it; %s", dir.Path(name), sizes, cause)
			}
			delete(unclaimed, name)
			saved = append(saved, &savedRank{rank: r, stage: stage, directory: name})
		}
	}
	if i := slices.IndexFunc(directories, func(name string) bool { return unclaimed[name] }); i >= 0 {
		return nil, fmt.Errorf("%s is no rank of %v, which the args record; move it away if another run left it", dir.Path(directories[i]), sizes)
	}
	return saved, nil
}

// readRanks reads the headers of all ranks, and reports the first fault in their order.
func readRanks(ctx context.Context, dir layouts.Dir, saved []*savedRank) error {
	faults := make([]error, len(saved))
	var group errgroup.Group
	group.SetLimit(parallelOpens)
	for i, r := range saved {
		group.Go(func() error {
			defer crash.Catch()
			if ctx.Err() == nil {
				faults[i] = r.read(dir)
			}
			return ctx.Err()
		})
	}
	if err := group.Wait(); err != nil {
		return err
	}
	for i, r := range saved {
		switch first := saved[0]; {
		case faults[i] != nil:
			return faults[i]
		case r.iteration != first.iteration:
			return fmt.Errorf("%s is of iteration %d, but %s of %d; all ranks must come from one save", r.file, r.iteration, first.file, first.iteration)
		case len(r.chunks) != len(first.chunks):
			return fmt.Errorf("%s has %d virtual stages, but %s has %d", r.file, len(r.chunks), first.file, len(first.chunks))
		}
	}
	return nil
}

// countLayers returns how many layers a state dict numbers. They restart at 0 in each.
func (s stateDict) countLayers() int { return s.countNumbered("decoder.layers.") }

func (s stateDict) countNumbered(prefix string) int {
	numbers := map[string]bool{}
	for name := range s {
		if rest, ok := strings.CutPrefix(name, prefix); ok {
			number, _, _ := strings.Cut(rest, ".")
			numbers[number] = true
		}
	}
	return len(numbers)
}

// storedVocabulary returns the embedding's rows on all tensor ranks.
func storedVocabulary(firstStage []*savedRank, tp int) (rows int, err error) {
	for _, r := range firstStage[:tp] {
		own, err := r.chunks[0].embeddingRows(r.file)
		if err != nil {
			return 0, err
		}
		rows += own
	}
	return rows, nil
}

// bindTorch reads the placement from right to left, rank by rank.
func (l *layout) bindTorch(a *args, g grid, stages [][]*savedRank, hints layouts.Hints) (*layouts.Checkpoint, error) {
	// The files, not the many flags that can shape a pipeline, say where the layers are.
	g.vpp = len(stages[0][0].chunks)
	var sample stateDicts
	for v := range g.vpp {
		for _, stage := range stages {
			sample = append(sample, stage[0].chunks[v])
			g.chunkLayers = append(g.chunkLayers, stage[0].chunks[v].countLayers())
		}
	}
	rows, err := storedVocabulary(stages[0], g.tp)
	if err != nil {
		return nil, err
	}
	k := pick(a.isMindSpeed(), kindMindSpeed, kindTorch)
	r, err := readArchitecture(k, a, sample, rows, hints)
	if err != nil {
		return nil, err
	}
	d := foundDialect(k, a, sample)
	if err := r.checkSavedGrid(d, g); err != nil {
		return nil, err
	}

	if at := slices.IndexFunc(sample, func(s stateDict) bool { return s.hasPrefix("mtp.") }); at >= 0 {
		g.afterMTP = len(sample) - 1 - at
	}
	normEndsLayers := k == kindTorch && len(r.spec.MTP) > 0 && sample[len(sample)-1][finalNormName] == nil

	var binder shard.Binder
	all := slices.Concat(stages...)
	for _, saved := range all {
		for v, state := range saved.chunks {
			s := site{spec: r.spec, dialect: d, chunk: g.chunk(saved.stage, v, normEndsLayers), vocabRows: rows, stored: state}
			if err := binder.Bind(saved.file, state, l.place(s.on(g, saved.rank))); err != nil {
				return nil, err
			}
		}
	}
	c, err := r.checkpoint(&binder, d, g, rows)
	if err != nil {
		return nil, err
	}
	// MindSpeed's converter calls its untrained output iteration 1.
	if c.Iteration = all[0].iteration; c.Iteration == 1 && a.knows("qkv_type") {
		c.Iteration = 0
	}
	for _, saved := range all {
		c.Tensors, c.Omitted = append(c.Tensors, saved.tensors...), append(c.Omitted, saved.omitted...)
	}
	c.Ranks = &torchRanks{spec: r.spec, mindSpeed: k == kindMindSpeed, extendEP: d.extendEP, tp: g.tp, ep: g.ep, etp: g.etp, stages: stages}
	return c, nil
}

// checkSavedGrid refuses a checkpoint whose ranks cannot hold the whole model.
func (r *reading) checkSavedGrid(d dialect, g grid) error {
	a, moe := r.args, summarise(r.spec).moe
	switch holders := g.ep * pick(d.extendEP, g.tp, 1); {
	case sum(g.chunkLayers) != len(r.spec.Layers):
		a.failf("the model has %d layers, but the pipeline stages hold %v", len(r.spec.Layers), g.chunkLayers)
	case moe.Experts%holders != 0:
		a.failf("%d expert ranks do not divide %d experts, so some were lost or scrambled at save time", holders, moe.Experts)
	case d.extendEP && g.tp > 1 && (d.form != legacyGrouped || g.etp != g.tp):
		a.failf("moe_tp_extend_ep is set, but the experts are not stored as weight1 and weight2 on every tensor rank; MindSpeed's converter scrambles such experts")
	}
	return a.err
}
