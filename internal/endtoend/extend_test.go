package endtoend

import (
	"context"
	"fmt"
	"path/filepath"
	"sync"
	"testing"

	"github.com/moeckpt/moeckpt"
	"github.com/moeckpt/moeckpt/formats"
	"github.com/moeckpt/moeckpt/formats/safetensors"
	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// This file adds a layout and a family as another module would: through exported API alone.

var toyFamily = model.Family{
	Name:         "toy_moe",
	Architecture: "ToyForCausalLM",
	Defaults:     `{"rms_norm_eps": 1e-6, "rope_theta": 1e4, "max_position_embeddings": 64}`,
	Names:        model.Names{MoE: "toys", Router: "chooser"},
	Describe: func(k *model.Keys, b *model.Blueprint) {
		k.Decoder(b, "depth")
		k.GroupedAttention(b)
		k.Size("toy_count", &b.MoE.Experts)
		k.Size("toy_width", &b.MoE.Width)
		k.Size("toys_per_token", &b.MoE.Router.TopK)
		b.MoE.Activation.Kind, b.MoE.Router.Sigmoid = model.SwiGLU, true
	},
}

// toyLayout keeps every matrix transposed, with its stored rows dealt over a file for each rank.
// It records no architecture, so it relies on the hints.
type toyLayout struct{}

func (toyLayout) Name() string                { return "toy" }
func (toyLayout) Traits() layouts.Traits      { return layouts.Traits{} }
func (toyLayout) Detect(dir layouts.Dir) bool { return dir.Has(toyFile(0)) }

func toyFile(rank int) string { return fmt.Sprintf("toy%d.safetensors", rank) }

func toyPlacements(spec *model.Spec, rank, ranks int) (placements []shard.Placement) {
	for p := range spec.Params() {
		e := spec.Expr(p)
		if len(e.Shape()) == 2 {
			e = shard.SplitUneven(shard.Transpose(e), 0, rank, ranks, 1)
		}
		placements = append(placements, shard.Placement{Name: p.String(), Expr: e})
	}
	return placements
}

func (toyLayout) Place(m *model.Model, target layouts.Target) (*layouts.Output, error) {
	out := &layouts.Output{Grid: layouts.Grid{TP: max(target.Grid.TP, 1)}, Marker: toyFile(0), Aside: m.Carried}
	for rank := range out.Grid.TP {
		file, err := m.Values.File(toyFile(rank), toyPlacements(m.Spec, rank, out.Grid.TP), func(tensors []tensor.Info) (formats.Image, error) {
			return safetensors.Image(tensors, nil)
		})
		if err != nil {
			return nil, err
		}
		out.Files = append(out.Files, file)
	}
	return out, target.Allow("toy", "tp")
}

func (toyLayout) Open(_ context.Context, dir layouts.Dir, hints layouts.Hints) (*layouts.Checkpoint, error) {
	c := &layouts.Checkpoint{Layout: "toy", Model: &model.Model{Spec: hints.Spec}}
	for dir.Has(toyFile(c.Grid.TP)) {
		c.Grid.TP++
	}
	var binder shard.Binder
	for rank := range c.Grid.TP {
		stored := map[string]*shard.Stored{}
		for _, view := range must.Get(safetensors.Read(must.Get(dir.Open(toyFile(rank))))).Tensors {
			stored[view.Name], c.Tensors = shard.StoredView(view), append(c.Tensors, view)
		}
		if err := binder.Bind(toyFile(rank), stored, toyPlacements(hints.Spec, rank, c.Grid.TP)); err != nil {
			return nil, err
		}
	}
	var err error
	c.Model.Values, err = binder.Values()
	return c, err
}

var registerToys = sync.OnceFunc(func() {
	model.Register(toyFamily)
	layouts.Register(toyLayout{})
})

func TestToyLayoutAndFamily(t *testing.T) {
	registerToys()
	dir := t.TempDir()
	writeConfig(t, dir, map[string]any{
		"model_type": "toy_moe", "depth": 2, "hidden_size": 16, "vocab_size": 31, "num_attention_heads": 4, "num_key_value_heads": 2,
		"toy_count": 4, "toy_width": 16, "toys_per_token": 1,
	})
	start := filepath.Join(dir, "start")
	must.Get(moeckpt.Synth(t.Context(), start, moeckpt.SynthOptions{Like: filepath.Join(dir, "config.json")}))
	if weights(t, start)["model.layers.1.toys.chooser.weight"] == "" {
		t.Error("the family's names were not used")
	}

	toy := convert(t, start, to("toy", layouts.Grid{TP: 3}))
	if report := must.Get(moeckpt.Diff(t.Context(), start, toy, moeckpt.OpenOptions{})); !report.OK() {
		t.Fatal(text(report))
	}
	megatron := convert(t, toy, to("megatron", layouts.Grid{TP: 2, EP: 2}))
	wantVerified(t, start, megatron, moeckpt.VerifyOptions{})
	wantSameWeights(t, start, convert(t, megatron, to("hf", layouts.Grid{})), nil)
}
