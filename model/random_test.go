package model_test

import (
	"bytes"
	"math"
	"math/rand/v2"
	"testing"

	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

func TestPresetsHaveThePublishedSizes(t *testing.T) {
	billions := map[string]float64{
		"tiny": 0.0016, "qwen3-30b-a3b": 30.5, "qwen3-235b-a22b": 235, "qwen1.5-moe-a2.7b": 14.3, "mixtral-8x7b": 46.7, "mixtral-8x22b": 141,
		"olmoe-1b-7b": 6.92, "deepseek-v3": 683, "kimi-k2": 1026, "kimi-k2.5": 1026, "glm-4.5": 357, "glm-4.5-air": 109, "gpt-oss-20b": 20.9, "gpt-oss-120b": 117,
		"llama4-scout": 108, "llama4-maverick": 401, "longcat-flash": 560, "glm-5.2": 753, "deepseek-v4-flash": 291,
		"qwen3-next-80b-a3b": 81.3, "qwen3.5-35b-a3b": 35.5, "qwen3.5-397b-a17b": 403,
	}
	for _, name := range model.PresetNames() {
		spec, count := must.Get(must.Get(model.Preset(name)).Spec()), 0
		for p := range spec.Params() {
			count += spec.Shape(p).Elements()
		}
		if got := float64(count) / 1e9; math.Abs(got/billions[name]-1) > 0.03 {
			t.Errorf("%s has %v billion parameters, want %v", name, got, billions[name])
		}
	}
	_, err := model.Preset("huge")
	must.Fail(t, err, "valid: deepseek-v3")
}

func TestRandomAtAnotherDepth(t *testing.T) {
	for _, name := range knownFixtures(t) {
		for _, depth := range []int{1, 3, 9} {
			m := must.Get(model.Random(must.Get(model.ParseConfig(fixtureBytes(t, name))), depth, 1))
			if len(m.Spec.Layers) != depth || !must.Get(m.Config.Spec()).Equal(m.Spec) || must.Get(m.Config.Quantisation()).Method != "" {
				t.Errorf("%s at depth %d:\n%s", name, depth, m.Config.Bytes())
			}
		}
	}
}

func TestRandomValuesDoNotDependOnTheBox(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 1))
	for name, value := range randomModel(t, "deepseek_v3", `"hidden_size": 37`).Values {
		box := tensor.Whole(value.Shape())
		for axis, size := range value.Shape() {
			start := random.IntN(size)
			box = box.With(axis, start, 1+random.IntN(size-start))
		}
		whole := must.Get(shard.Load(value, value.DType()))
		for _, dtype := range []tensor.DType{value.DType(), tensor.F32} {
			got, want := tensor.NewBlock(dtype, box.Size), tensor.NewBlock(dtype, box.Size)
			if value.Read(box, got) != nil || kernels.Copy(want, whole.Slice(box)) != nil || !bytes.Equal(got.Data, want.Data) {
				t.Errorf("%s: %v as %v differs from that part of the whole", name, box, dtype)
			}
		}
	}
}

func TestRandomValuesAreDistinctAndScaled(t *testing.T) {
	config, seen := must.Get(model.Preset("tiny")), map[string]string{}
	for seed := range uint64(2) {
		for name, value := range must.Get(model.Random(config, 2, seed)).Values {
			data := string(stored(value))
			if other, ok := seen[data]; ok {
				t.Errorf("%s equals %s", name, other)
			}
			seen[data] = name
		}
	}
	down := must.Get(model.Random(config, 1, 0)).Values["layer 0 expert 0 down"]
	var sum, squares float64
	for _, x := range floats(down) {
		sum, squares = sum+float64(x), squares+float64(x*x)
	}
	if gain := math.Sqrt(squares / float64(down.Shape()[0])); gain < 0.7 || gain > 1.45 || math.Abs(sum) > 4*math.Sqrt(squares) {
		t.Errorf("a matrix multiplies sizes by %v, and sums to %v", gain, sum)
	}
}

func BenchmarkRandom(b *testing.B) {
	value := must.Get(model.Random(must.Get(model.Preset("qwen3-30b-a3b")), 1, 0)).Values["layer 0 expert 0 up"]
	box := tensor.Whole(value.Shape()).With(0, 0, 128)
	block := tensor.NewBlock(value.DType(), box.Size)
	b.SetBytes(int64(len(block.Data)))
	for b.Loop() {
		if err := value.Read(box, block); err != nil {
			b.Fatal(err)
		}
	}
}

func TestAShortGemmaEndsInAGlobalLayer(t *testing.T) {
	config := must.Get(model.ParseConfig(fixtureBytes(t, "bridged/hf/gemma4_text")))
	if layers := must.Get(model.Random(config, 2, 1)).Spec.Layers; layers[0].Attention.Window == 0 || layers[1].Attention.Window > 0 {
		t.Errorf("got %+v", layers)
	}
}
