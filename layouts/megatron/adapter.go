package megatron

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/internal/lora"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/layouts/internal/yamlfile"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/blocks"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/disk"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/grid"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// Megatron-Bridge saves a LoRA run's adapters alone. Beside a base's X.weight they are A and B, stacked as it is.
const adapterA, adapterB = ".adapter.linear_in.weight", ".adapter.linear_out.weight"

// refuseAdapter tells an adapter from a model by its tensors.
func refuseAdapter(root layouts.Dir, stored disk.States) error {
	if len(stored) != 1 || stored.Find("word_embeddings.weight") != nil {
		return nil
	}
	for _, name := range slices.Sorted(maps.Keys(stored[0])) {
		if strings.Contains(name, ".adapter.") {
			return lora.NoModel(root.Path("."), name)
		}
	}
	return nil
}

// adapterRun is what run_config.yaml says of an adapter.
type adapterRun struct {
	Peft struct {
		Class       string `yaml:"_target_"`
		Dim         int
		Alpha       float64
		Normalised  bool `yaml:"normalize_moe_lora"`
		Shared      bool `yaml:"share_expert_adapters"`
		SharedOuter bool `yaml:"experts_shared_outer_loras"`
	}
	Checkpoint struct {
		Base string `yaml:"pretrained_checkpoint"`
	}
}

// ReadAdapter reads the adapter that Megatron-Bridge saved in a directory. It returns nil if there is none.
func ReadAdapter(root layouts.Dir) (*lora.Adapter, error) {
	dir, _, err := findIteration(root)
	if err != nil || !disk.IsDist(dir) {
		return nil, nil //nolint:nilerr // It is no checkpoint of Megatron's.
	}
	saved, err := disk.ReadDist(dir)
	if err != nil || refuseAdapter(root, saved.Chunks()) == nil {
		return nil, err
	}
	run, err := readAdapterRun(dir)
	if err != nil {
		return nil, err
	}
	a := &lora.Adapter{Format: "Megatron-Bridge", Base: run.Checkpoint.Base, Rank: run.Peft.Dim, Alpha: run.Peft.Alpha, Tensors: saved.Chunks()[0]}
	for _, name := range slices.Sorted(maps.Keys(a.Tensors)) {
		module, isA := strings.CutSuffix(name, adapterA)
		other, isB := strings.CutSuffix(name, adapterB)
		switch {
		case isA && a.Tensors[module+adapterB] != nil:
			a.Modules, a.Unties = append(a.Modules, module), a.Unties || strings.HasSuffix(module+".weight", disk.HeadName)
		case !isB || a.Tensors[other+adapterA] == nil:
			a.Unsupported = cmp.Or(a.Unsupported, fmt.Errorf("%s has no use in a merge", name))
		}
	}
	for feature, on := range map[string]bool{"normalize_moe_lora": run.Peft.Normalised, "share_expert_adapters": run.Peft.Shared} {
		if on {
			a.Features = append(a.Features, feature)
		}
	}
	slices.Sort(a.Features)
	a.Unsupported = cmp.Or(run.unsupported(), a.Unsupported)
	a.Changes = func(m *model.Model) ([]lora.Change, error) { return run.changes(a, m.Spec) }
	return a, nil
}

func readAdapterRun(dir layouts.Dir) (run adapterRun, err error) {
	const name = "run_config.yaml"
	text, err := dir.ReadFile(name)
	if err != nil {
		return run, fmt.Errorf("%w; only it records the alpha of an adapter", err)
	}
	root, err := yamlfile.Root(text)
	if err == nil && root != nil {
		err = root.Decode(&run)
	}
	if err != nil {
		return run, fmt.Errorf("%s: %w", dir.Path(name), err)
	} else if run.Peft.Dim < 1 || !(run.Peft.Alpha > 0) {
		return run, fmt.Errorf("%s: peft has no dim and alpha", dir.Path(name))
	}
	return run, nil
}

func (run adapterRun) unsupported() error {
	switch class := run.Peft.Class; {
	case !strings.HasSuffix(class, ".LoRA") && !strings.HasSuffix(class, ".VLMLoRA"):
		return fmt.Errorf("peft is %s; of Megatron-Bridge's adapters, only LoRA can be merged", class)
	case run.Peft.SharedOuter:
		return errors.New("experts_shared_outer_loras is set, which moeckpt cannot merge")
	}
	return nil
}

// changes finds each module in the placement of a torch_dist checkpoint of the base.
func (run adapterRun) changes(a *lora.Adapter, spec *model.Spec) (changes []lora.Change, err error) {
	if spec == nil {
		return nil, errors.New("an adapter of Megatron-Bridge needs a base of a known family")
	}
	whole := blocks.Share{Index: 0, Of: 1}
	site := blocks.Site{
		Spec: spec, Framework: bridge.framework, Dialect: blocks.Dialect{Dist: true, TE: true}, Dense: whole, Experts: whole, Width: whole,
		Chunk: grid.Chunk{Layers: len(spec.Layers), Embedding: true, FinalNorm: true, Head: true, MTP: true}, VocabRows: spec.Vocab, Stored: disk.State{},
	}
	targets := map[string]shard.Expr{}
	for _, site.LayerAxis = range []bool{blocks.Summarise(spec, site.Framework).StacksLayers(), false} {
		for _, p := range blocks.Place(site) {
			targets[p.Name] = p.Expr
		}
	}
	for _, module := range a.Modules {
		target, found := targets[strings.TrimPrefix(module, "language_model.")+".weight"]
		if !found || len(target.Shape()) < 2 {
			return nil, lora.NoModule(module)
		}
		change, err := run.change(module, target, a.Tensors[module+adapterB], a.Tensors[module+adapterA])
		if err != nil {
			return nil, err
		}
		changes = append(changes, change)
	}
	return changes, nil
}

func (run adapterRun) change(module string, target shard.Expr, b, a *shard.Stored) (lora.Change, error) {
	shape, rank := target.Shape(), run.Peft.Dim
	lead, n := shape[:len(shape)-2], len(shape)
	if run.Peft.Normalised && len(a.Shape()) == n && strings.Contains(module, "experts.experts.") {
		rank = max(a.Shape()[n-2], 1)
	}
	if err := cmp.Or(lora.CheckShape(module+adapterA, a.Shape(), slices.Concat(lead, tensor.Shape{rank, shape[n-1]})),
		lora.CheckShape(module+adapterB, b.Shape(), slices.Concat(lead, tensor.Shape{shape[n-2], rank}))); err != nil {
		return lora.Change{}, err
	}
	bs, errB := matricesOf(b)
	as, errA := matricesOf(a)
	return lora.Change{Module: module, Target: target, Rank: rank, Scale: float32(run.Peft.Alpha / float64(rank)),
		Factors: func(i int) (_, _ lora.Factor) { return lora.Factor{Batch: bs[i]}, lora.Factor{Batch: as[i]} }}, cmp.Or(errB, errA)
}

// matricesOf takes a stack apart, through all its leading axes.
func matricesOf(stack *shard.Stored) ([]shard.Value, error) {
	n := len(stack.Shape()) - 2
	lead, matrix := stack.Shape()[:n], stack.Shape()[n:]
	parts, strides := make([][]shard.Chunk, lead.Elements()), lead.Strides()
	for _, chunk := range stack.Chunks() {
		for i := range chunk.Box.Size[:n].Elements() {
			view, index := chunk.View, 0
			for axis, size := range chunk.Box.Size[:n] {
				view.Offset += int64(i % size * view.Strides[axis] * view.DType.Size())
				index, i = index+(chunk.Box.Start[axis]+i%size)*strides[axis], i/size
			}
			view.Shape, view.Strides = view.Shape[n:], view.Strides[n:]
			parts[index] = append(parts[index], shard.Chunk{Box: tensor.Box{Start: chunk.Box.Start[n:], Size: view.Shape}, View: view})
		}
	}
	matrices := make([]shard.Value, len(parts))
	for i, chunks := range parts {
		var err error
		if matrices[i], err = shard.NewStored(matrix, chunks); err != nil {
			return nil, err
		}
	}
	return matrices, nil
}
