package megatron_test

import (
	"bytes"
	"testing"

	"github.com/moeckpt/moeckpt/formats/pickle"
	"github.com/moeckpt/moeckpt/internal/fixtures"
	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/tensor"
)

const trained = "trained/qwen3_moe-torch_dist-ep2"

func weightsOnly(o options) options {
	o.WeightsOnly = true
	return o
}

func TestTrainedPaddingRowsAreKeptAndRepeated(t *testing.T) {
	source := open(t, fixtures.Path(t, trained), "")
	stored, _ := distWeights(source.Path)
	spec := source.Model.Spec
	for _, o := range []options{
		{Grid: grid{EP: 1}},
		{To: "megatron", Grid: grid{PP: 2}},
		{To: "megatron", Grid: grid{TP: 2}, Dialect: dialect{VocabMultiple: 500}},
		{To: "mindspeed", Grid: grid{TP: 2}, Dialect: dialect{VocabMultiple: 8}},
	} {
		out := open(t, convert(t, source.Path, weightsOnly(o)), "")
		for role, name := range map[model.Role]string{model.Embedding: "embedding.word_embeddings.weight", model.Head: "output_layer.weight"} {
			own, got := stored[name].Data[spec.Vocab*spec.Hidden*2:], load(out.Model.Padding[role]).Data
			if role == model.Head && bytes.Count(own, []byte{0}) == len(own) {
				t.Fatalf("the fixture's %s has no trained padding", name)
			}
			if want := bytes.Repeat(own, len(got)/len(own)+1)[:len(got)]; !bytes.Equal(got, want) {
				t.Errorf("%s %v: the padding of %s is not the source's", o.To, o.Grid, name)
			}
		}
	}
}

func TestEveryCopyOfTheEmbeddingGetsTheSamePadding(t *testing.T) {
	for family, name := range map[string]string{"qwen3_moe-tied-yarn": "output_layer.weight", "deepseek_v3-mtp": "embedding.word_embeddings.weight"} {
		out := convert(t, twin(t, family), options{To: "megatron", Grid: grid{PP: 2}, Dialect: dialect{VocabPadding: "mean"}})
		weights := torchWeights(out)
		first, second := weights["mp_rank_00_000/model/embedding.word_embeddings.weight"].Data, weights["mp_rank_00_001/model/"+name].Data
		if last := first[len(first)-64:]; !bytes.Equal(first, second) || bytes.Count(last, []byte{0}) == len(last) {
			t.Errorf("%s: the copies differ, or end in zeros", family)
		}
	}
	_, err := tryConvert(t, twin(t, "mixtral"), options{To: "megatron", Dialect: dialect{VocabPadding: "noise"}})
	must.Fail(t, err, "valid: zero mean")
}

func TestTrainedPaddingDoesNotLeak(t *testing.T) {
	source := variant(t, "deepseek_v3-mtp", map[string]any{"vocab_size": 1001})
	out := convert(t, source, options{To: "megatron", Grid: grid{TP: 4, PP: 2}})
	copies := 0
	editState(rankFiles(out)[6:], func(state *pickle.Dict) {
		for _, name := range []string{"embedding.word_embeddings.weight", "output_layer.weight"} {
			if block, ok := pickle.Get[tensor.Block](state, name); ok {
				copies++
				block.Data[len(block.Data)-1] = byte(copies)
			}
		}
	})
	if copies != 3 {
		t.Fatalf("the last tensor rank has %d vocabulary matrices; want the embedding, MTP's copy and the head", copies)
	}
	foreign(out)
	for _, o := range []options{{To: "hf"}, {Grid: grid{TP: 2}}} {
		wantSame(t, open(t, source, ""), open(t, convert(t, out, o), ""), tensorsOnly)
	}
}

func TestIteration(t *testing.T) {
	for name, want := range map[string]int{trained: 100, oneRank: 7, dist: 7, "mindspeed/qwen3_moe-tp1": 0} {
		if got := open(t, fixtures.Path(t, name), "").Iteration; got != want {
			t.Errorf("%s: iteration %d; want %d", name, got, want)
		}
	}
}
