package fsdp_test

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/moeckpt/moeckpt"
	"github.com/moeckpt/moeckpt/formats/dcp"
	"github.com/moeckpt/moeckpt/formats/safetensors"
	"github.com/moeckpt/moeckpt/internal/fixtures"
	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/layouts"
)

func twinOf(t *testing.T, name string) string { return fixtures.Path(t, "fsdp/"+name+"-hf") }

func options(to, config string) moeckpt.ConvertOptions {
	return moeckpt.ConvertOptions{
		To: to, OpenOptions: moeckpt.OpenOptions{Config: config}, Verify: true, Device: "cpu", RunOptions: moeckpt.RunOptions{NoSync: true},
	}
}

func convert(t *testing.T, src string, o moeckpt.ConvertOptions) (string, *moeckpt.Summary, error) {
	dst := filepath.Join(t.TempDir(), "out")
	summary, err := moeckpt.Convert(t.Context(), src, dst, o)
	return dst, summary, err
}

func wantTwin(t *testing.T, out, twin string) {
	t.Helper()
	got, want := tensorsOf(out), tensorsOf(twin)
	if len(got) != len(want) {
		t.Errorf("%d tensors, want %d", len(got), len(want))
	}
	for name := range want {
		if got[name] != want[name] {
			t.Fatalf("%s differs", name)
		}
	}
}

func tensorsOf(path string) map[string]string {
	dir, tensors := layouts.OpenDir(path), map[string]string{}
	defer dir.Close()
	data := must.Get(dir.ReadFile("model.safetensors"))
	for _, view := range must.Get(safetensors.Read(must.Get(dir.Open("model.safetensors")))).Tensors {
		tensors[view.Name] = fmt.Sprint(view.DType, view.Shape) + string(data[view.Offset:view.Offset+view.Size()])
	}
	return tensors
}

func TestFixturesConvertToTheirTwins(t *testing.T) {
	withOptimizer := []string{"qwen3_moe-accelerate", "deepseek_v3-veomni", "qwen3_moe-titan", "deepseek_v3-titan", "qwen3_moe-verl"}
	for _, twin := range fixtures.Glob(t, "fsdp/*-hf") {
		name := strings.TrimSuffix(filepath.Base(twin), "-hf")
		t.Run(name, func(t *testing.T) {
			o := options("hf", twinOf(t, name))
			if strings.Contains(name, "verl") {
				o.Config = ""
			}
			out, summary, err := convert(t, fixtures.Path(t, "fsdp/"+name), o)
			must.OK(t, err)
			wantTwin(t, out, twinOf(t, name))
			listed := slices.ContainsFunc(summary.Omitted, func(o layouts.Omission) bool { return o.Optimizer && o.Bytes > 0 })
			if summary.Source.Layout != "fsdp" || listed != slices.Contains(withOptimizer, name) {
				t.Errorf("read as %s, leaving out %v", summary.Source.Layout, summary.Omitted)
			}
		})
	}
}

func TestToMegatronAndBack(t *testing.T) {
	twin := twinOf(t, "deepseek_v3-veomni")
	between, _, err := convert(t, fixtures.Path(t, "fsdp/deepseek_v3-veomni"), options("megatron-dist", twin))
	must.OK(t, err)
	out, _, err := convert(t, between, options("hf", ""))
	must.OK(t, err)
	wantTwin(t, out, twin)
}

// unknownFamily returns a twin's config under another model_type.
func unknownFamily(t *testing.T, name string) string {
	path, text := filepath.Join(t.TempDir(), "config.json"), must.Get(os.ReadFile(filepath.Join(twinOf(t, name), "config.json")))
	must.Do(os.WriteFile(path, bytes.ReplaceAll(text, []byte(`"qwen3_moe"`), []byte(`"unheard_of"`)), 0o666))
	return path
}

func TestUnknownFamiliesGoToHuggingFaceOnly(t *testing.T) {
	const name = "qwen3_moe-accelerate"
	src, config := fixtures.Path(t, "fsdp/"+name), unknownFamily(t, name)
	out, _, err := convert(t, src, options("hf", config))
	must.OK(t, err)
	wantTwin(t, out, twinOf(t, name))
	_, _, err = convert(t, src, options("megatron", config))
	must.Fail(t, err, `unknown family "unheard_of"`)

	out, summary, err := convert(t, src, options("hf", ""))
	must.OK(t, err)
	if wantTwin(t, out, twinOf(t, name)); !strings.Contains(strings.Join(summary.Warnings, "\n"), "has no config") {
		t.Errorf("warnings: %q", summary.Warnings)
	}
}

func TestMissingFilesAreErrors(t *testing.T) {
	const last = "model/shard-00003-model-00001-of-00001.safetensors"
	for _, c := range []struct {
		name, file, want string
		unknown          bool
	}{
		{"deepseek_v3-veomni", "__2_0.distcp", "__2_0.distcp is missing", false},
		{"deepseek_v3-veomni", ".metadata", "written last", false},
		{"deepseek_v3-verl-hsdp", "actor/model_world_size_4_rank_3.pt", "rank_3.pt is missing", false},
		{"qwen3_moe-dcp-safetensors", "model/shard-00002-model-00001-of-00001.safetensors", "leave a gap", false},
		{"qwen3_moe-dcp-safetensors", last, "a file after shard-00002", false},
		{"qwen3_moe-dcp-safetensors", last, "a file after shard-00002", true},
	} {
		src, o := fixtures.Copy(t, "fsdp/"+c.name), options("hf", twinOf(t, c.name))
		if must.Do(os.Remove(filepath.Join(src, c.file))); c.unknown {
			o.Config = unknownFamily(t, c.name)
		}
		_, _, err := convert(t, src, o)
		must.Fail(t, err, c.want)
	}
}

func TestARankFileInAnothersPlaceIsAGap(t *testing.T) {
	actor := filepath.Join(fixtures.Copy(t, "fsdp/qwen3_moe-verl"), "actor")
	must.Do(os.WriteFile(actor+"/model_world_size_3_rank_1.pt", must.Get(os.ReadFile(actor+"/model_world_size_3_rank_0.pt")), 0o666))
	_, _, err := convert(t, actor, options("hf", ""))
	must.Fail(t, err, "leave a gap")
}

func TestItIsOnlyRead(t *testing.T) {
	src := fixtures.Path(t, "fsdp/qwen3_moe-verl")
	_, err := moeckpt.Reshard(t.Context(), src, filepath.Join(t.TempDir(), "out"), moeckpt.ConvertOptions{})
	must.Fail(t, err, "fsdp is only read")
	_, _, err = convert(t, fixtures.Path(t, "fsdp/qwen3_moe-accelerate/optimizer_0"), options("hf", ""))
	must.Fail(t, err, "holds no weights")
}

func TestATrainedExpertBiasIsLossy(t *testing.T) {
	const name = "qwen3_moe-titan-main"
	step := filepath.Join(fixtures.Copy(t, "fsdp/"+name), "step-1")
	dir := layouts.OpenDir(step)
	tensors := must.Get(dcp.ReadMetadata(must.Get(dir.Open(dcp.MetadataName)))).Tensors
	bias := slices.DeleteFunc(tensors, func(t *dcp.Tensor) bool { return !strings.Contains(t.Name, "expert_bias") })
	view := must.Get(dcp.Views(bias, dir.Open))[0][0]
	data := must.Get(os.ReadFile(view.File.Name()))
	dir.Close()
	binary.LittleEndian.PutUint32(data[view.Offset:], math.Float32bits(0.5))
	must.Do(os.WriteFile(view.File.Name(), data, 0o666))

	o := options("hf", twinOf(t, name))
	_, _, err := convert(t, step, o)
	must.Fail(t, err, "expert bias", "lossy", "--allow-lossy")
	o.AllowLossy = true
	out, summary, err := convert(t, step, o)
	must.OK(t, err)
	if wantTwin(t, out, twinOf(t, name)); !strings.Contains(strings.Join(summary.Warnings, "\n"), "expert bias") {
		t.Errorf("warnings: %q", summary.Warnings)
	}
}

func TestTheLatestFinishedStepIsRead(t *testing.T) {
	const name = "qwen3_moe-titan-main"
	run := fixtures.Copy(t, "fsdp/"+name)
	for _, step := range []string{"/step-9", "/step-10", "/step-11"} {
		must.Do(os.CopyFS(run+step, os.DirFS(run+"/step-1")))
	}
	must.Do(os.Remove(run + "/step-11/.metadata"))
	if in := must.Get(moeckpt.Inspect(t.Context(), run, moeckpt.OpenOptions{})); in.Iteration != 10 {
		t.Errorf("step %d was read", in.Iteration)
	}
}

func TestAComparisonLendsItsConfig(t *testing.T) {
	const name = "deepseek_v3-titan-main"
	report, err := moeckpt.Verify(t.Context(), fixtures.Path(t, "fsdp/"+name), twinOf(t, name), moeckpt.VerifyOptions{Device: "cpu", Tokens: 8})
	if must.OK(t, err); !report.OK() || report.Forward == nil {
		t.Errorf("%+v", report)
	}
}
