package endtoend

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/moeckpt/moeckpt"
	"github.com/moeckpt/moeckpt/internal/fixtures"
	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/layouts"
)

func withConfig(layout, config string) moeckpt.ConvertOptions {
	o := to(layout, noGrid)
	o.Config = config
	return o
}

// convertWarning converts, and requires a warning.
func convertWarning(t *testing.T, src string, o moeckpt.ConvertOptions, want string) string {
	t.Helper()
	dst, summary, err := tryConvert(t, src, o)
	if must.OK(t, err); !slices.ContainsFunc(summary.Warnings, func(w string) bool { return strings.Contains(w, want) }) {
		t.Errorf("warnings %q, want one with %q", summary.Warnings, want)
	}
	return dst
}

func withFiles(t *testing.T, fixture string, files map[string]string) string {
	t.Helper()
	dir := fixtures.Copy(t, fixture)
	for name, data := range files {
		must.OK(t, os.WriteFile(filepath.Join(dir, name), []byte(data), 0o666))
	}
	return dir
}

func TestCompanionsTravel(t *testing.T) {
	assets := map[string]string{"tokenizer.json": "{}", "chat_template.jinja": "{{ é }}", "modeling_custom.py": ""}
	src := withFiles(t, "hf/llama4-multimodal", assets)
	wantAll := func(dir string) {
		t.Helper()
		wantSameWeights(t, src, dir, nil)
		got := tree(t, dir)
		for name, data := range assets {
			if kept, found := got[name]; !found || kept != data {
				t.Errorf("%s was lost", name)
			}
		}
	}
	first := convert(t, src, to("megatron", layouts.Grid{TP: 2}))
	second := convert(t, first, to("megatron-dist", noGrid))
	wantAll(convert(t, second, to("hf", noGrid)))
	link := filepath.Join(t.TempDir(), "latest")
	must.OK(t, os.Symlink(filepath.Join(first, "release"), link))
	wantAll(convert(t, link, to("hf", noGrid)))

	// After training elsewhere there is only the framework's own checkpoint. --config gives the rest back.
	must.OK(t, errors.Join(os.RemoveAll(filepath.Join(second, "moeckpt")), os.Remove(filepath.Join(second, "moeckpt.json"))))
	for _, reference := range []string{src, first} {
		wantAll(convert(t, second, withConfig("hf", reference)))
	}

	must.OK(t, os.Remove(filepath.Join(first, "moeckpt/carried.safetensors")))
	_, _, err := tryConvert(t, first, to("hf", noGrid))
	must.Fail(t, err, "carried.safetensors", "moeckpt.json lists it")
}

func TestGivenTokenizerWinsOverTheKeptOne(t *testing.T) {
	src := withFiles(t, "hf/mixtral", map[string]string{"tokenizer.json": "old", "chat_template.jinja": "old"})
	given := withFiles(t, "hf/mixtral", map[string]string{"tokenizer.json": "new"})
	got := tree(t, convertWarning(t, convert(t, src, to("megatron", noGrid)), withConfig("hf", given), "chat_template.jinja"))
	if got["tokenizer.json"] != "new" || got["chat_template.jinja"] != "old" {
		t.Errorf("tokenizer %q, template %q", got["tokenizer.json"], got["chat_template.jinja"])
	}
	if got := tree(t, convertWarning(t, src, withConfig("hf", given), "config.json of its own")); got["tokenizer.json"] != "old" {
		t.Error("a Hugging Face model lost its own tokenizer")
	}
}

func TestConfigOfAnotherModel(t *testing.T) {
	multimodal, bloom := fixtures.Path(t, "hf/llama4-multimodal"), fixtures.Path(t, "hf/bloom")
	qwen := fixtures.Path(t, "megatron/qwen3_moe-torch-tp1")
	_, _, err := tryConvert(t, qwen, withConfig("megatron-dist", fixtures.Path(t, "hf/mixtral")))
	must.Fail(t, err, "mixtral/config.json is of another model")
	if _, kept := tree(t, convertWarning(t, qwen, withConfig("megatron-dist", multimodal), "no tensors"))["moeckpt/carried.safetensors"]; kept {
		t.Error("another model's vision tower was carried")
	}

	o := to("popxl-2d", layouts.Grid{TP: 2, TP2: 2})
	o.Drop = []string{"*ln_f.bias"}
	incomplete := convert(t, bloom, o)
	_, _, err = tryConvert(t, incomplete, withConfig("hf", multimodal))
	must.Fail(t, err, "is not the model that")
	if must.Get(moeckpt.Diff(t.Context(), bloom, incomplete, moeckpt.OpenOptions{Config: bloom})).OK() {
		t.Error("--config stood in for a missing weight")
	}
}

func TestAnotherModelSavedIntoAnOutput(t *testing.T) {
	dir := convert(t, withFiles(t, "hf/mixtral", map[string]string{"tokenizer.json": "stale"}), to("megatron", noGrid))
	must.OK(t, os.Remove(filepath.Join(dir, "latest_checkpointed_iteration.txt")))
	must.OK(t, os.CopyFS(dir, os.DirFS(fixtures.Path(t, "megatron/qwen3_moe-torch_dist-tp1"))))
	_, _, err := tryConvert(t, dir, to("hf", noGrid))
	must.Fail(t, err, "moeckpt/config.json", "--config")

	twin := fixtures.Path(t, "hf/qwen3_moe")
	exported := convertWarning(t, dir, withConfig("hf", twin), "another model")
	if wantSameWeights(t, twin, exported, nil); tree(t, exported)["tokenizer.json"] != "" {
		t.Error("the other model's tokenizer was exported")
	}
}

func TestTrainingSavedIntoAnExportWins(t *testing.T) {
	dir := convert(t, fixtures.Path(t, "hf/qwen3_moe"), to("hf", noGrid))
	must.OK(t, os.CopyFS(dir, os.DirFS(fixtures.Path(t, "megatron/qwen3_moe-torch-tp1"))))
	if found := must.Get(moeckpt.Inspect(t.Context(), dir, moeckpt.OpenOptions{})); found.Layout != "megatron" {
		t.Errorf("found %s, want megatron", found.Layout)
	}
}

func TestUnknownVocabularyStaysUnknown(t *testing.T) {
	src, o := fixtures.Path(t, "hf/qwen2_moe"), to("nanotron", noGrid)
	o.Dialect.VocabMultiple = 128
	foreign := convert(t, src, o)
	must.OK(t, errors.Join(os.RemoveAll(filepath.Join(foreign, "moeckpt")), os.Remove(filepath.Join(foreign, "moeckpt.json"))))
	padded := convertWarning(t, foreign, to("hf", noGrid), "may count padding rows")
	again := convert(t, padded, to("megatron", layouts.Grid{TP: 4}))
	wantVerified(t, src, padded, moeckpt.VerifyOptions{})
	wantVerified(t, src, again, moeckpt.VerifyOptions{})
	if got, want := config(t, convert(t, again, withConfig("hf", src)))["vocab_size"], config(t, src)["vocab_size"]; got != want {
		t.Errorf("vocab_size %v, want %v", got, want)
	}
}
