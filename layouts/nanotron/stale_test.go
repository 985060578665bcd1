package nanotron_test

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/moeckpt/moeckpt"
	"github.com/moeckpt/moeckpt/internal/fixtures"
	"github.com/moeckpt/moeckpt/internal/must"
)

func TestStaleMetadataGivesWayWithAWarning(t *testing.T) {
	const tied = "nanotron/qwen2moe-tied-tp2-pp2-ep1-interleaved"
	for _, test := range []struct {
		fixture string
		change  change
		want    string
	}{
		{qwen, edit("config.yaml", "num_experts: 8", "num_experts: 16"), "model_config.json is followed, because the stored tensors fit it"},
		{qwen, edit("model_config.json", `"hidden_size": 32`, `"hidden_size": 64`), `disagree on ["hidden_size"]; config.yaml is followed`},
		{qwen, edit("config.yaml", "tie_word_embeddings: false", "tie_word_embeddings: true"), "model_config.json is followed"},
		{qwen, put("model_config.json", `{"hidden`), "the model is taken from config.yaml"},
		{qwen, setting("vocab_size: 204", "vocab_size: 190"), "vocab_size is 190, but 204 rows are stored; the rows are followed"},
		{qwen, setting("vocab_size: 204", "vocab_size: 32000"), "the rows are followed"},
		{qwen, setting("    hidden_size: 32", "    hidden_size: 64\n    hidden_size: 32"), "gives hidden_size a second value; the last one counts"},
		{qwen, setting("use_cache: true", "expert_dropout: 0.5"), "does not define, so they are neither converted nor verified: expert_dropout 0.5"},
		{qwen, edit("config.yaml", "use_cache: true", "expert_dropout: 0.0\n    norm_topk_prob: false"), ""},
		{tied, func(t *testing.T, dir string) {
			must.OK(t, os.CopyFS(filepath.Join(dir, head), os.DirFS(filepath.Join(dir, "model/model/token_position_embeddings/pp_block/token_embedding"))))
		}, "the stored lm_head is left out, as nanotron would"},
	} {
		t.Run(test.want, func(t *testing.T) {
			t.Parallel()
			dir := fixtures.Copy(t, test.fixture)
			test.change(t, dir)
			dst, summary := summarise(t, dir, on(2, 1, 1))
			wantWarning(t, summary.Warnings, test.want)
			wantEquivalent(t, fixtures.Path(t, test.fixture), dst)
		})
	}
}

func TestAVocabularyThatNanotronWouldPadIsTheTrueOne(t *testing.T) {
	dir := fixtures.Copy(t, qwen)
	setting("vocab_size: 204", "vocab_size: 203")(t, dir)
	wantWarning(t, open(t, dir, "").Warnings, "the rest is taken for padding")
	if report := must.Get(moeckpt.Diff(t.Context(), fixtures.Path(t, qwenTwin), dir, moeckpt.OpenOptions{})); !report.OK() {
		t.Errorf("%+v", report.Findings)
	}
}

func TestAConfigNeverCutsRowsInSilence(t *testing.T) {
	configFor := func(vocab int) string {
		dir := fixtures.Copy(t, qwenTwin)
		replace(t, dir, "config.json", `"vocab_size": 203`, fmt.Sprint(`"vocab_size": `, vocab))
		return dir
	}
	unknownMultiple := fixtures.Copy(t, qwen)
	remove("config.yaml")(t, unknownMultiple)
	rewritten, _ := summarise(t, fixtures.Path(t, qwen), on(1, 1, 1))
	options := on(1, 1, 1)
	options.Dialect.VocabMultiple = 128
	ours, _ := summarise(t, fixtures.Path(t, qwenTwin), options)
	foreign, _ := summarise(t, fixtures.Path(t, qwenTwin), options)
	remove("config.yaml", "moeckpt.json", "moeckpt")(t, foreign)
	for _, test := range []struct {
		path, config string
		vocab        int
		want         string
	}{
		{unknownMultiple, configFor(190), 204, "padding cannot have made that"},
		{unknownMultiple, configFor(203), 203, ""},
		{rewritten, configFor(190), 204, "padding cannot have made that"},
		{ours, configFor(190), 203, "the checkpoint records 203 tokens"},
		{ours, configFor(210), 210, ""},
		{foreign, configFor(190), 190, "the last 66 stored rows are taken for padding"},
	} {
		checkpoint := open(t, test.path, test.config)
		if wantWarning(t, checkpoint.Warnings, test.want); checkpoint.Model.Spec.Vocab != test.vocab {
			t.Errorf("%q: the vocabulary is %d, want %d", test.want, checkpoint.Model.Spec.Vocab, test.vocab)
		}
	}
}
