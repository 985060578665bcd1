package megatron

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"

	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/layouts/internal/hashtable"
	"github.com/moeckpt/moeckpt/layouts/internal/padding"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/args"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/blocks"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/cond"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/disk"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/grid"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/rankview"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

func (l *layout) Open(ctx context.Context, root layouts.Dir, hints layouts.Hints) (*layouts.Checkpoint, error) {
	dir, warnings, err := findIteration(root)
	if err != nil {
		return nil, err
	}
	found := &layout{dist: disk.IsDist(dir), place: l.place}
	var saved *disk.Saved
	if found.dist {
		saved, err = disk.ReadDist(dir)
	} else {
		saved, err = disk.ReadTorch(ctx, dir)
	}
	if err != nil {
		return nil, err
	}
	if err := refuseAdapter(root, saved.Chunks()); err != nil {
		return nil, err
	}
	var a *args.Args
	for i := 0; a == nil; i++ { // the last profile takes every checkpoint
		if found.profile = profiles[i]; found.Name() != "" {
			if a, err = found.recognise(dir, saved.Args); err != nil {
				return nil, err
			}
		}
	}
	run, err := readRunConfig(dir)
	if err != nil {
		return nil, err
	}
	tower, err := takeTower(saved, run, hints.Config)
	if err = cmp.Or(err, refuseValueHead(saved)); err != nil {
		return nil, err
	}
	c, err := found.newReading(a, saved.Chunks().Find).checkpoint(dir, saved, hints)
	if err != nil {
		return nil, err
	}
	c.Warnings = append(c.Warnings, warnings...)
	if addTower(c, tower); found.Name() == nameBridge {
		noteBridge(c, dir, run, l.Name())
	}
	c.Assets, err = disk.TokenizerFiles(dir.Sub("tokenizer"))
	return c, err
}

// A reading pieces a model together from args, tensors and hints. Its faults and warnings gather in the args.
type reading struct {
	blocks.Reader
	layout *layout
	spec   *model.Spec
	// fromConfig says that the checkpoint records no architecture, so the config speaks for it.
	fromConfig bool
	unknown    []string
}

func (l *layout) newReading(a *args.Args, shape func(suffix string) tensor.Shape) *reading {
	return &reading{Reader: blocks.Reader{Args: a, Framework: l.framework, Shape: shape}, layout: l}
}

func (r *reading) arch() *blocks.Architecture { return blocks.Summarise(r.spec, r.Framework) }

func (r *reading) checkpoint(dir layouts.Dir, saved *disk.Saved, hints layouts.Hints) (*layouts.Checkpoint, error) {
	l, chunks := r.layout, saved.Chunks()
	rows, err := saved.VocabRows()
	if err != nil {
		return nil, err
	}
	if err := r.readArchitecture(chunks, rows, hints); err != nil {
		return nil, err
	}
	if hints.Spec == nil {
		r.refuseSplitHeadNorms(saved)
	}
	d := l.foundDialect(r.Args, chunks)
	d.TE = d.TE || r.arch().NeedsTE() != "" // though no name may show it
	g, held := r.grids(d, chunks)
	if r.Err != nil {
		return nil, r.Err
	}
	site := blocks.Site{Spec: r.spec, Framework: r.Framework, Dialect: d, VocabRows: rows}
	asStored := r.placer(saved, site, held)
	values, err := r.bind(saved, asStored)
	if err != nil {
		return nil, err
	}
	optimizer := r.offerOptimizer(dir, saved, site, g, asStored, values)
	if err := r.restoreVectors(values, readNote(hints.Note).Vectors); err != nil {
		return nil, err
	}
	maps.Copy(values, hashtable.As(tensor.I64, r.spec, values))
	m := &model.Model{Spec: r.spec, Values: values, Padding: padding.Take(values), Unknown: r.unknown}
	if r.On("fp8") {
		saved.Omitted.NameFP8State()
	}
	converted := r.Origin == args.OfConfig && saved.Iteration == l.iteration // a converter's number counts no steps
	return &layouts.Checkpoint{
		Layout: l.Name(), Grid: g.Public(), Dialect: publicDialect(d, r.arch()), Iteration: cond.Pick(converted, 0, saved.Iteration),
		Model: m, Optimizer: optimizer, ConfigKeys: configKeys(r.Args), Warnings: r.Warnings,
		Tensors: saved.Tensors, Omitted: append(paddingOmitted(m), saved.Omitted...),
		Ranks: &rankview.Checkpoint{
			Spec: r.spec, Stages: saved.Stages, TP: held.TP, EP: held.EP, ETP: held.ETP,
			Global: l.dist, ExtendEP: d.ExtendEP && !l.dist, SkipsShared: r.Framework.SkipsShared,
		},
		Native: &native{layout: l, dialect: d, grid: g, args: r.Args},
	}, nil
}

// readArchitecture takes all that it can from the checkpoint, and only the rest from the hints.
func (r *reading) readArchitecture(chunks disk.States, vocabRows int, hints layouts.Hints) error {
	if err := r.readArgs(chunks, hints.Spec); err != nil {
		return err
	}
	r.followTensors(chunks)
	if experts := (len(r.spec.Layers) + len(r.spec.MTP)) * r.arch().MoE.Experts; experts > args.MaxExperts {
		return fmt.Errorf("%s: the layers have %d experts in all; the limit is %d", r.File, experts, args.MaxExperts)
	}
	if hints.Spec == nil {
		r.listUnknown()
	} else {
		r.complete(hints.Spec)
	}
	if r.settleVocabulary(vocabRows, hints); r.Err != nil {
		return r.Err
	}
	if err := r.spec.Normalise(); err != nil {
		return fmt.Errorf("%s: %w", r.File, err)
	}
	r.WarnOfKeys()
	gaps, _ := r.arch().Gaps()
	r.Warnings = slices.Concat(r.Warnings, gaps, r.ignoredFlags())
	return nil
}

// readArgs sets the Spec to what the args say. If they say no architecture, the config fills them in.
func (r *reading) readArgs(chunks disk.States, config *model.Spec) (err error) {
	if r.RefuseKeys(); r.Err != nil {
		return r.Err
	}
	if own := r.layout.configSpec; own != nil {
		if r.spec, err = own(r.Args); r.spec != nil || err != nil {
			r.AsConfig = true
			return err
		}
	}
	// Megatron loads a checkpoint that has only a handful of args, or none.
	if r.fromConfig = !r.Knows("moe_router_topk") && !r.Knows("swiglu"); r.fromConfig {
		if config == nil {
			return fmt.Errorf("%s: the checkpoint does not record its architecture; give the model's Hugging Face config with --config", r.File)
		}
		var s args.Settings
		blocks.Summarise(r.toStoredDepth(config, chunks), r.Framework).Describe(&s)
		r.Values = args.Merged(s.Values, r.Values)
	}
	r.spec = r.Spec()
	return r.Err
}

// ignoredFlags warns of recorded settings that the run may not have used.
func (r *reading) ignoredFlags() []string {
	if r.layout.usesAllArgs || r.fromConfig {
		return nil
	}
	arch := r.arch()
	_, ignored := arch.RopeCaveats()
	before019 := r.Knows("train_iters") && !r.Knows("mtp_detach_heads")
	return cond.Texts(
		cond.Text(ignored != "", ignored+"; if this run did not set it, the factor in the config should be 8"),
		cond.Text(before019 && r.On("rotary_seq_len_interpolation_factor") && arch.Attention.Rope.Scaling.Kind == "linear",
			"before release 0.19 pretrain_gpt.py ignores --rotary-seq-len-interpolation-factor; unless this run set it in code, the config should have no rope_scaling"),
	)
}

// grids returns the run's grid and the files' grid, which for torch_dist is one rank. It fails if the files lack part of the model.
func (r *reading) grids(d blocks.Dialect, chunks disk.States) (run, held grid.Grid) {
	g, layers, experts := grid.Recorded(r.Args), len(r.spec.Layers), r.arch().MoE.Experts
	if d.Dist {
		g.ChunkLayers, g.AfterMTP = g.RecordedChunks(r.Args, layers), g.RecordedAfterMTP(r.Args)
		return g, grid.Single(layers)
	}
	// The files, not the many flags that can shape a pipeline, say where the layers are.
	g.VPP = len(chunks) / g.PP
	for _, chunk := range chunks {
		g.ChunkLayers = append(g.ChunkLayers, chunk.CountLayers())
	}
	if at := slices.IndexFunc(chunks, func(s disk.State) bool { return s.HasPrefix("mtp.") }); at >= 0 {
		g.AfterMTP = len(chunks) - 1 - at
	}
	switch holders := g.EP * cond.Pick(d.ExtendEP, g.TP, 1); {
	case grid.Sum(g.ChunkLayers) != layers:
		r.Failf("the model has %d layers, but the pipeline stages hold %v", layers, g.ChunkLayers)
	case experts%holders != 0:
		r.Failf("%d expert ranks do not divide %d experts, so some were lost or scrambled at save time", holders, experts)
	case d.ExtendEP && g.TP > 1 && (d.Form != blocks.LegacyGrouped || g.ETP != g.TP):
		r.Failf("moe_tp_extend_ep is set, but the experts are not stored as weight1 and weight2 on every tensor rank; MindSpeed's converter scrambles such experts")
	}
	return g, g
}

// A placer places each virtual stage of a rank that was read.
type placer func(rank *disk.Rank) [][]shard.Placement

func (r *reading) placer(saved *disk.Saved, site blocks.Site, held grid.Grid) placer {
	chunks := saved.Chunks()
	site.LayerAxis = site.Dist && r.arch().StacksLayers() && !chunks[0].HasPrefix("decoder.layers.0.")
	normEndsLayers := r.layout.mtpVaries() && len(r.spec.MTP) > 0 && chunks[len(chunks)-1][disk.FinalNormName] == nil
	return func(rank *disk.Rank) (placed [][]shard.Placement) {
		for v, state := range rank.Chunks {
			own := site.On(held, rank.Rank, held.Chunk(rank.Stage, v, normEndsLayers))
			own.Stored = state
			placed = append(placed, r.layout.place(own))
		}
		return placed
	}
}

// bind matches each rank's tensors to the placement, and proves that every parameter is there.
func (r *reading) bind(saved *disk.Saved, place placer) (shard.Values, error) {
	var binder shard.Binder
	for _, rank := range slices.Concat(saved.Stages...) {
		for v, placed := range place(rank) {
			if err := binder.Bind(rank.File, rank.Chunks[v], placed); err != nil {
				return nil, err
			}
		}
	}
	values, err := binder.Values()
	if err != nil {
		return nil, err
	}
	for param := range r.spec.Params() {
		if values[param.String()] == nil {
			return nil, fmt.Errorf("%s: the args describe a %v, which no rank holds", r.File, param)
		}
	}
	return values, nil
}
