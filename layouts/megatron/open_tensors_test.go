package megatron_test

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/moeckpt/moeckpt/formats/pickle"
	"github.com/moeckpt/moeckpt/internal/fixtures"
	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/tensor"
)

// withoutArgs returns a torch_dist checkpoint as verl saves one.
func withoutArgs(t *testing.T, source string) string {
	out := foreign(convert(t, source, options{To: "megatron-dist"}))
	remove(out, "release/common.pt")
	return out
}

func TestVocabularyIsTheLargestClaimThatTheRowsAllow(t *testing.T) {
	for _, c := range []struct {
		args         any
		config, want int
		says         string
	}{
		{190, 203, 203, "190 in the checkpoint and 203 in the config"},
		{210, 203, 210, "210 in the checkpoint and 203 in the config"},
		{203, 300, 203, "203 in the checkpoint and 300 in the config"},
		{-1, 203, 203, "vocab_size of -1 is ignored"},
		{300, 203, 203, "vocab_size of 300 is ignored"},
		{-1, 0, 256, "all 256 rows are kept"},
	} {
		o := options{To: "hf"}
		if c.config > 0 {
			o.Config = filepath.Join(variant(t, "qwen3_moe", map[string]any{"vocab_size": c.config}), "config.json")
		}
		source := withArgs(t, map[string]any{"vocab_size": c.args})
		wantText(t, warningsOf(t, source, o.Config), c.says)
		got := open(t, convert(t, source, o), "")
		if got.Model.Spec.Vocab != c.want {
			t.Errorf("%+v: %d tokens", c, got.Model.Spec.Vocab)
		} else if c.want == 203 {
			wantSame(t, open(t, twin(t, "qwen3_moe"), ""), got, tensorsOnly)
		}
	}
}

func TestStaleArgsGiveWayToTensors(t *testing.T) {
	for says, args := range map[string]map[string]any{
		"announce 1 multi-token":        {"mtp_num_layers": 1},
		"padded_vocab_size is 128":      {"padded_vocab_size": 128},
		"is stored, and is kept as the": {"untie_embeddings_and_output_weights": false},
	} {
		source := withArgs(t, args)
		wantText(t, warningsOf(t, source, ""), says)
		for _, o := range []options{{To: "hf"}, {Grid: grid{PP: 2}}} {
			wantSame(t, open(t, twin(t, "qwen3_moe"), ""), open(t, convert(t, source, o), ""), tensorsOnly)
		}
	}
}

func TestStoredNamesCountTheMTPLayers(t *testing.T) {
	want := open(t, twin(t, "deepseek_v3-mtp"), "")
	for _, to := range []string{"megatron", "mindspeed"} {
		out := foreign(convert(t, want.Path, options{To: to, Grid: grid{PP: 2}}))
		setArgs(out, map[string]any{"mtp_num_layers": nil})
		wantSame(t, want, open(t, out, ""), tensorsOnly)
		wantText(t, warningsOf(t, out, ""), "announce 0 multi-token")

		setArgs(out, map[string]any{"mtp_num_layers": 1})
		editState(rankFiles(out), func(state *pickle.Dict) {
			for _, entry := range slices.Clone(state.Entries) {
				if strings.HasPrefix(entry.Key.(string), "mtp.") {
					state.Delete(entry.Key.(string))
				}
			}
		})
		if mtp := open(t, out, "").Model.Spec.MTP; len(mtp) > 0 {
			t.Errorf("%s: %d MTP layers", to, len(mtp))
		}
	}
}

func TestConfigThatSpeaksForACheckpointGivesWayToTensors(t *testing.T) {
	for says, claims := range map[string]map[string]any{
		"announces 1 multi-token": {"num_nextn_predict_layers": 1},
		"announces 6 layers":      {"num_hidden_layers": 6},
		"announces tied":          {"tie_word_embeddings": true},
	} {
		want := open(t, twin(t, "glm4_moe"), "")
		source, o := withoutArgs(t, want.Path), options{To: "hf"}
		o.Config = filepath.Join(variant(t, "glm4_moe", claims), "config.json")
		wantText(t, warningsOf(t, source, o.Config), says)
		wantSame(t, want, open(t, convert(t, source, o), ""), tensorsOnly)
		if claims["num_nextn_predict_layers"] != nil {
			o.Drop = []string{"mtp.*"}
			wantSame(t, want, open(t, convert(t, source, o), ""), tensorsOnly)
		}
	}
	tied := open(t, variant(t, "qwen3_moe", map[string]any{"tie_word_embeddings": true}), "")
	got := open(t, withoutArgs(t, tied.Path), twin(t, "qwen3_moe"))
	wantSame(t, tied, got, tensorsOnly)
	wantText(t, fmt.Sprint(got.Warnings), "the embedding is the head")
}

func TestStoredCopyOfATiedHeadStaysTied(t *testing.T) {
	want := open(t, twin(t, "qwen3_moe-tied-yarn"), "")
	out := foreign(convert(t, want.Path, options{To: "megatron"}))
	editState(rankFiles(out), func(state *pickle.Dict) {
		embedding, _ := state.Get("embedding.word_embeddings.weight")
		state.Set("output_layer.weight", embedding)
	})
	wantSame(t, want, open(t, out, ""), tensorsOnly)
}

func TestWindowThatTheRunDidNotHave(t *testing.T) {
	config := variant(t, "mixtral", map[string]any{"sliding_window": 4})
	wantText(t, warningsOf(t, fixtures.Path(t, "megatron/mixtral-torch-tp2-pp2-ep2-etp2"), config), "run with no attention window")
}

func TestOmittedHasTrueNamesAndEveryFile(t *testing.T) {
	for _, name := range []string{oneRank, dist, trained} {
		dir := fixtures.Copy(t, name)
		saved := must.Get(filepath.Glob(filepath.Join(dir, "iter_*")))[0]
		must.Do(os.Mkdir(filepath.Join(saved, "loader"), 0o755))
		write(saved, "loader/state.pt", "12345")
		write(saved, "layer_wise_optimizer_0.pt", "123")
		write(saved, "notes.txt", "1")
		omitted := fmt.Sprint(open(t, dir, "").Omitted)
		wantText(t, omitted, "{other training state loader/state.pt 5 false}", "{optimizer state layer_wise_optimizer_0.pt 3 true}", "{other file notes.txt 1 false}")
		if strings.Contains(omitted, "FP8") || strings.Count(omitted, "other file") != 1 {
			t.Errorf("%s: %s", name, omitted)
		}
	}
	dir := withArgs(t, map[string]any{"fp8": "hybrid"})
	editState(rankFiles(dir), func(state *pickle.Dict) {
		state.Set("output_layer._extra_state", tensor.NewBlock(tensor.U8, tensor.Shape{9}))
	})
	wantText(t, fmt.Sprint(open(t, dir, "").Omitted), "FP8 scaling state (_extra_state) mp_rank_00/output_layer._extra_state 9")
}
