package nanotron_test

import (
	"bytes"
	"path/filepath"
	"strings"
	"testing"

	"github.com/moeckpt/moeckpt"
	"github.com/moeckpt/moeckpt/internal/fixtures"
	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

const (
	head    = "model/model/lm_head/pp_block/"
	rowSize = 32 * 2 // of the fixtures' heads, in bytes
)

func headPadding(t *testing.T, path string) []byte {
	t.Helper()
	return must.Get(shard.Load(open(t, path, "").Model.Padding[model.Head], tensor.BF16)).Data
}

func summarise(t *testing.T, src string, options moeckpt.ConvertOptions) (string, *moeckpt.Summary) {
	t.Helper()
	dst := filepath.Join(t.TempDir(), "out")
	options.To, options.NoSync = "nanotron", true
	return dst, must.Get(moeckpt.Convert(t.Context(), src, dst, options))
}

// wantWarning requires a warning that has some text, or none at all if that is empty.
func wantWarning(t *testing.T, warnings []string, want string) {
	t.Helper()
	if all := strings.Join(warnings, "\n"); !strings.Contains(all, want) || want == "" && all != "" {
		t.Errorf("warnings %q; want %q", warnings, want)
	}
}

func TestTrainedPaddingIsKeptAndRepeated(t *testing.T) {
	src, row := fixtures.Copy(t, qwen), bytes.Repeat([]byte{0x40, 0xbf}, rowSize/2)
	editWeightFile(t, filepath.Join(src, head+rank1), func(f *weightFile) { copy(f.Data[len(f.Data)-rowSize:], row) })
	options := on(4, 1, 1)
	options.Config, options.Dialect.VocabMultiple = fixtures.Path(t, qwenTwin), 8
	dst, summary := summarise(t, src, options)
	wantWarning(t, summary.Warnings, "")
	last := readWeightFile(t, filepath.Join(dst, head+"model_weight_pp-rank-0-of-1_tp-rank-3-of-4.safetensors"))
	if !bytes.HasSuffix(last.Data, bytes.Repeat(row, 224-203)) {
		t.Error("the padding does not repeat the trained row")
	}
	megatron := must.Get(convert(t, dst, moeckpt.ConvertOptions{To: "megatron-dist"}))
	if back := must.Get(convert(t, megatron, on(2, 1, 1))); !bytes.Equal(headPadding(t, back), row) {
		t.Error("the row was lost on the way through Megatron")
	}
}

func TestNewPaddingIsZeroOrTheMeanRow(t *testing.T) {
	for how, wantZero := range map[string]bool{"": true, "zero": true, "mean": false} {
		options := on(2, 1, 1)
		options.Dialect.VocabPadding = how
		dst, _ := summarise(t, fixtures.Path(t, qwenTwin), options)
		if rows := headPadding(t, dst); len(rows) != rowSize || bytes.Equal(rows, make([]byte, rowSize)) != wantZero {
			t.Errorf("--vocab-padding %q gave %x", how, rows)
		}
	}
}

func TestCountersAreAllKeptOrAllZero(t *testing.T) {
	src := fixtures.Copy(t, qwen)
	all(
		edit("checkpoint_metadata.json", `"last_train_step": 0`, `"last_train_step": 7`), edit("config.yaml", "  step: 0", "  step: 7"),
		edit("checkpoint_metadata.json", `samples": 0`, `samples": 28`), edit("config.yaml", "samples: 0", "samples: 28"),
	)(t, src)
	for version, step := range map[string]int{"1.5": 7, "1.4": 0} {
		options := on(1, 1, 1)
		options.Dialect.NanotronVersion = version
		dst, summary := summarise(t, src, options)
		wantWarning(t, summary.Warnings, "the run starts over: nanotron goes on from step 7 only")
		text := read(t, dst, "checkpoint_metadata.json") + read(t, dst, "config.yaml")
		if got := open(t, dst, "").Iteration; got != step || strings.Count(text, ": 28") != 3*step/7 {
			t.Errorf("format %s: step %d, and\n%s", version, got, text)
		}
	}
}

func TestTrainingSettingsThatNanotronLacksAreNamed(t *testing.T) {
	src := fixtures.Copy(t, qwenTwin)
	replace(t, src, "config.json", `"attention_dropout": 0.0`, `"attention_dropout": 0.1`)
	_, summary := summarise(t, src, on(1, 1, 1))
	wantWarning(t, summary.Warnings, "attention_dropout 0.1, but nanotron trains with no dropout")
}
