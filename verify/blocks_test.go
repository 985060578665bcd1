package verify_test

import (
	"maps"
	"path"
	"strings"
	"testing"

	"github.com/moeckpt/moeckpt/internal/fixtures"
	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/verify"
)

// tableRanks hands over the logical parameters as one rank, by Layer.Blocks alone.
type tableRanks struct{ *model.Model }

func (r tableRanks) weight(p model.Param) verify.Weight {
	return verify.FromValue(r.Values[p.String()])
}

func (r tableRanks) Outer() (verify.Outer, error) {
	embedding := []verify.Weight{r.weight(model.Param{Role: model.Embedding})}
	outer := verify.Outer{Embedding: embedding, Head: embedding, Norm: r.weight(model.Param{Role: model.FinalNorm})}
	if !r.Spec.Tied {
		outer.Head = []verify.Weight{r.weight(model.Param{Role: model.Head})}
	}
	return outer, nil
}

func (r tableRanks) Layer(i int) (verify.Layer, error) {
	layer := verify.Layer{Blocks: map[model.Block][]verify.Share{}}
	for _, b := range r.Spec.Layers[i].Blocks() {
		share := verify.Share{}
		for p := range r.Spec.BlockParams(i, b) {
			share[p.Role] = r.weight(p)
		}
		layer.Blocks[b] = []verify.Share{share}
	}
	return layer, nil
}

// Cutting each layer into a mixer's layer and an MLP's keeps the function, so transformers' logits still hold.
func TestLayersOfOneBlockHandedOverByRole(t *testing.T) {
	onEachDevice(t, func(t *testing.T, device kernels.Device) {
		whole := fixture(t, "dense/hf/qwen3").Model
		cut := &model.Model{Spec: whole.Spec.Clone(), Values: maps.Clone(whole.Values)}
		cut.Spec.Layers = nil
		for i, layer := range whole.Spec.Layers {
			cut.Spec.Layers = append(cut.Spec.Layers, model.Layer{Attention: layer.Attention}, model.Layer{Dense: layer.Dense})
			for n, b := range layer.Blocks() {
				for p := range whole.Spec.BlockParams(i, b) {
					cut.Values[model.Param{Role: p.Role, Layer: 2*i + n}.String()] = whole.Values[p.String()]
				}
			}
		}
		a := &verify.Subject{Name: "cut", Model: cut, Ranks: tableRanks{cut}}
		o := verify.Options{Device: on(device), Expect: recordingOf(t, "dense/hf/qwen3")}
		wantText(t, run(t, a, a, o), true, "recorded logits error", "OK: equivalent")

		faulty := withLayer(a, 3, func(l *verify.Layer) {
			share := l.Blocks[cut.Spec.Layers[3].Blocks()[0]][0]
			share[model.DenseUp] = swapped(share[model.DenseUp], 0, 0)
		})
		wantText(t, run(t, a, faulty, o), false, "layer 3 dense mlp, first GEMM", "rows of the up projection are out of order: 0 1")
	})
}

func TestDenseModelsMatchTheirRecordings(t *testing.T) {
	onEachDevice(t, func(t *testing.T, device kernels.Device) {
		for _, name := range fixtures.Glob(t, "dense/*/*") {
			family, _, _ := strings.Cut(path.Base(name), "-")
			twin := "dense/hf/" + family
			b := open(t, fixtures.Path(t, name), fixtures.Path(t, twin))
			report := run(t, fixture(t, twin), b, verify.Options{Device: on(device), Expect: recordingOf(t, twin)})
			if wantText(t, report, true, "recorded logits error", "OK: equivalent, on "); len(report.Checks) != 2 || report.NotShown != nil {
				t.Errorf("want the tensors and the logits alone:\n%s", text(t, report))
			}
		}
	})
}
