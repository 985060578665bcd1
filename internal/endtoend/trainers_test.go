package endtoend

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/moeckpt/moeckpt"
	"github.com/moeckpt/moeckpt/formats/pickle"
	"github.com/moeckpt/moeckpt/formats/torchzip"
	"github.com/moeckpt/moeckpt/internal/fixtures"
	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/layouts/megatron"
)

// The directories of verl and ms-swift are imitations, put together from their source.

// withoutArchitecture saves a model as torch_dist in dir, with args that have only the grid.
func withoutArchitecture(t *testing.T, twin, dir string) {
	must.Do(os.CopyFS(dir, os.DirFS(convert(t, twin, to("megatron-dist", layouts.Grid{}))+"/release")))
	args, root := &pickle.Dict{}, &pickle.Dict{}
	args.Add("tensor_model_parallel_size", 1)
	root.Add("args", pickle.Namespace(args))
	image := must.Get(torchzip.Image(root, nil))
	data := make([]byte, image.Size)
	for _, patch := range image.Frame(nil) {
		copy(data[patch.Offset:], patch.Data)
	}
	must.Do(os.WriteFile(dir+"/common.pt", data, 0o666))
}

func put(path, text string) {
	must.Do(os.MkdirAll(filepath.Dir(path), 0o777))
	must.Do(os.WriteFile(path, []byte(text), 0o666))
}

func TestAnyDirectoryOfVerlWillDo(t *testing.T) {
	twin, run := fixtures.Path(t, "hf/qwen3_moe"), t.TempDir()
	actor := run + "/global_step_5/actor"
	withoutArchitecture(t, twin, actor+"/dist_ckpt")
	put(actor+"/huggingface/config.json", string(must.Get(os.ReadFile(twin+"/config.json"))))
	put(actor+"/huggingface/tokenizer.json", "{}")
	put(run+"/latest_checkpointed_iteration.txt", "5")
	for _, path := range []string{run, run + "/global_step_5", actor, actor + "/dist_ckpt"} {
		out := convert(t, path, to("hf", layouts.Grid{}))
		if wantSameWeights(t, twin, out, nil); tree(t, out)["tokenizer.json"] != "{}" {
			t.Errorf("%s: the tokenizer is missing", path)
		}
	}
}

func TestCheckpointsOfSwift(t *testing.T) {
	twin, save := fixtures.Path(t, "hf/qwen3_moe"), t.TempDir()+"/checkpoint-40"
	must.Do(os.CopyFS(save, os.DirFS(twin)))
	withoutArchitecture(t, twin, save+"/iter_0000040")
	put(save+"/latest_checkpointed_iteration.txt", "40")
	want := func(layout string) {
		out, summary, err := tryConvert(t, save, to("hf", layouts.Grid{}))
		must.OK(t, err)
		wantSameWeights(t, twin, out, nil)
		if again := must.Get(moeckpt.Inspect(t.Context(), out, moeckpt.OpenOptions{})); summary.Source.Layout != layout || again.Layout != "hf" {
			t.Errorf("read as %s, and the export as %s", summary.Source.Layout, again.Layout)
		}
	}
	want("megatron-dist")
	for _, name := range []string{".metadata", "metadata.json", "__0_0.distcp"} { // as with no_save_optim
		must.Do(os.Remove(save + "/iter_0000040/" + name))
	}
	want("hf")

	_, err := moeckpt.Inspect(t.Context(), filepath.Dir(filepath.Dir(save)), moeckpt.OpenOptions{})
	must.Fail(t, err, "some below it", save)
}

// A grid's weights are those of its largest rank file.
func TestGridsForGPUs(t *testing.T) {
	for _, family := range []string{"deepseek_v3-mtp", "gpt_oss"} {
		twin := fixtures.Path(t, "hf/"+family)
		in := must.Get(moeckpt.Inspect(t.Context(), twin, moeckpt.OpenOptions{}))
		must.OK(t, in.FitGPUs(8))
		if !slices.IsSortedFunc(in.Grids, func(a, b megatron.Fit) int {
			return int(a.WeightBytes + a.OptimizerBytes - b.WeightBytes - b.OptimizerBytes)
		}) {
			t.Error("the grids are not in order")
		}
		fit := in.Grids[slices.IndexFunc(in.Grids, func(f megatron.Fit) bool { return strings.HasPrefix(f.Grid.String(), "TP2 PP2 VPP1 EP4 ETP1") })]
		grid := fit.Grid
		grid.DP = 0
		out, summary, err := tryConvert(t, twin, to("megatron", grid))
		must.OK(t, err)
		held, fullest := map[string]int64{}, int64(0)
		for _, stored := range must.Get(moeckpt.Inspect(t.Context(), out, moeckpt.OpenOptions{})).Tensors {
			held[stored.File] += 2 * int64(stored.Shape.Elements())
			fullest = max(fullest, held[stored.File])
		}
		if fit.WeightBytes != fullest || summary.GPUs != 8 || fit.Grid.DP != 2 {
			t.Errorf("%s: %+v on %d GPUs; the fullest rank has %d bytes", family, fit, summary.GPUs, fullest)
		}
		// With no replicas, each weight of two bytes has twelve of state.
		must.OK(t, in.FitGPUs(1))
		if one := in.Grids[0]; len(in.Grids) != 1 || one.OptimizerBytes != 6*one.WeightBytes {
			t.Errorf("%+v", in.Grids)
		}
	}
	for want, grid := range map[int]layouts.Grid{256: {TP: 4, PP: 4, EP: 16, ETP: 4}, 64: {TP: 4, PP: 4, EP: 16, ETP: 1}, 12: {TP: 4, EP: 3, ETP: 1}, 0: {}} {
		if got := grid.GPUs(); got != want {
			t.Errorf("%v takes %d GPUs, want %d", grid, got, want)
		}
	}
}
