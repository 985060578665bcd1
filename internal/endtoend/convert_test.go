package endtoend

import (
	"context"
	"errors"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/moeckpt/moeckpt"
	"github.com/moeckpt/moeckpt/internal/fixtures"
	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/layouts/hf"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

var noGrid layouts.Grid

func TestDropIsListed(t *testing.T) {
	o := to("megatron", noGrid)
	o.Drop, o.Verify = []string{"vision_model.*"}, true
	_, summary, err := tryConvert(t, fixtures.Path(t, "hf/llama4-multimodal"), o)
	must.OK(t, err)
	listed := layouts.Omission{Rule: "--drop vision_model.*", Name: "vision_model.class_embedding", Bytes: 32}
	if !slices.Contains(summary.Omitted, listed) || !slices.Equal(summary.Carried, []string{"multi_modal_projector.linear_1.weight"}) {
		t.Errorf("omitted %v, carried %v", summary.Omitted, summary.Carried)
	}
}

func TestDroppedPredictionLayerHasASize(t *testing.T) {
	src, o := fixtures.Path(t, "hf/deepseek_v3-mtp"), to("hf", noGrid)
	o.Drop = []string{"mtp.*"}
	_, summary, err := tryConvert(t, src, o)
	must.OK(t, err)
	stored, sizes := must.Get(moeckpt.Inspect(t.Context(), src, moeckpt.OpenOptions{})).Tensors, map[string]int64{}
	for _, omitted := range summary.Omitted {
		sizes[omitted.Name] = omitted.Bytes
	}
	for _, s := range stored {
		if strings.HasPrefix(s.Name, "model.layers.2.") && sizes[s.Name] != s.Size() {
			t.Errorf("%s: %d bytes, want %d", s.Name, sizes[s.Name], s.Size())
		}
	}
}

func TestDryRunPredictsEveryByte(t *testing.T) {
	for _, layout := range builtinLayouts {
		src, o := fixtures.Path(t, "hf/qwen2_moe"), to(layout.Name(), noGrid)
		written := map[string]int64{}
		for name, data := range tree(t, convert(t, src, o)) {
			written[name] = int64(len(data))
		}
		o.DryRun = true
		dst, summary, err := tryConvert(t, src, o)
		must.OK(t, err)
		predicted := map[string]int64{}
		for _, file := range summary.Files {
			predicted[file.Path] = file.Size
		}
		if diff := cmp.Diff(written, predicted); diff != "" || len(must.Get(os.ReadDir(filepath.Dir(dst)))) > 0 {
			t.Errorf("%s: %s", layout.Name(), diff)
		}
	}
}

func TestQuantisedSourcesTrainInBF16(t *testing.T) {
	for _, name := range []string{"hf/deepseek_v3-fp8", "hf/gpt_oss-mxfp4"} {
		o := to("megatron", layouts.Grid{TP: 2, EP: 2, ETP: 1})
		o.Verify = true
		back := convert(t, convert(t, fixtures.Path(t, name), o), to("hf", noGrid))
		twin := fixtures.Path(t, name+"-dequantised")
		wantVerified(t, twin, back, moeckpt.VerifyOptions{})
		wantSameWeights(t, twin, back, func(name string) bool { return strings.HasSuffix(name, "e_score_correction_bias") })
		if _, kept := config(t, back)["quantization_config"]; kept {
			t.Errorf("%s: quantization_config was kept", name)
		}
	}
}

func TestEditsPassVerification(t *testing.T) {
	bias := 0.0
	for name, c := range map[string]struct {
		fixture, layout string
		edits           moeckpt.Edits
	}{
		"f16":          {"hf/deepseek_v3", "megatron", moeckpt.Edits{DType: tensor.F16}},
		"f32":          {"hf/qwen2_moe", "nanotron", moeckpt.Edits{DType: tensor.F32}},
		"fp8":          {"hf/qwen3_moe", "hf", moeckpt.Edits{DType: tensor.F8E4M3}},
		"from fp8":     {"hf/deepseek_v3-fp8", "hf-fused", moeckpt.Edits{DType: tensor.BF16}},
		"other blocks": {"hf/deepseek_v3-fp8", "hf", moeckpt.Edits{DType: tensor.F8E4M3}},
		"kept fp8":     {"hf/deepseek_v3-fp8", "hf-fused", moeckpt.Edits{}},
		"no mtp":       {"hf/deepseek_v3-mtp", "megatron", moeckpt.Edits{Drop: []string{"mtp.*"}}},
		"more zeros":   {"hf/longcat_flash", "hf", moeckpt.Edits{AddZeroExperts: 12}},
		"live zeros":   {"hf/qwen3_moe", "mindspeed", moeckpt.Edits{AddZeroExperts: 4, ZeroBias: &bias, AllowLossy: true}},
		"no shared":    {"hf/deepseek_v3", "mindspeed", moeckpt.Edits{AddZeroExperts: 4, AllowLossy: true}},
		"inexact size": {"hf/olmoe", "mindspeed", moeckpt.Edits{AddZeroExperts: 3, AllowLossy: true}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			o := to(c.layout, noGrid)
			o.Edits, o.Verify = c.edits, true
			convert(t, fixtures.Path(t, c.fixture), o)
		})
	}
}

func TestOnlyAnExactOutputIsCalledUnchanged(t *testing.T) {
	for fixture, want := range map[string]bool{"hf/qwen3_moe": true, "hf/deepseek_v3": false} {
		o := to("mindspeed", noGrid)
		o.AddZeroExperts, o.AllowLossy, o.DryRun = 4, true, true
		_, summary, err := tryConvert(t, fixtures.Path(t, fixture), o)
		if must.OK(t, err); strings.Contains(summary.Edits[0], "unchanged") != want {
			t.Errorf("%s: %q", fixture, summary.Edits)
		}
	}
}

func TestZeroExpertsComeAndGo(t *testing.T) {
	for fixture, zeros := range map[string]int{"hf/mixtral": 4, "hf/qwen3_moe": 4, "hf/olmoe": 8, "hf/longcat_flash": 12} {
		for _, ep := range []int{1, 2, 4} {
			src, add, remove := fixtures.Path(t, fixture), to("mindspeed", layouts.Grid{EP: ep}), to("hf", noGrid)
			add.AddZeroExperts, remove.RemoveZeroExperts = zeros, true
			enlarged := convert(t, src, add)
			if report := wantVerified(t, src, enlarged, moeckpt.VerifyOptions{Expect: filepath.Join(src, "expected.safetensors")}); len(report.Edited) == 0 {
				t.Errorf("%s: the report names no edited tensor", fixture)
			}
			back := convert(t, enlarged, remove)
			wantSameWeights(t, src, back, func(name string) bool { return zeros == 12 && unusedByLongCat.MatchString(name) })
			if diff := cmp.Diff(config(t, src), config(t, back)); diff != "" {
				t.Errorf("%s: %s", fixture, diff)
			}
		}
	}
}

// swapping is a layout with a bug: it writes two experts in each other's places.
type swapping struct{ layouts.Layout }

func (swapping) Name() string            { return "swapping" }
func (swapping) Detect(layouts.Dir) bool { return false }

func (s swapping) Place(m *model.Model, target layouts.Target) (*layouts.Output, error) {
	out, err := s.Layout.Place(m, target)
	var ups []*shard.Tensor
	for i := range out.Files[0].Tensors {
		if t := &out.Files[0].Tensors[i]; strings.HasSuffix(t.Name, "up_proj.weight") {
			ups = append(ups, t)
		}
	}
	ups[0].Expr, ups[1].Expr = ups[1].Expr, ups[0].Expr
	return out, err
}

var registerSwapping = sync.OnceFunc(func() { layouts.Register(swapping{hf.Published}) })

func TestFailedVerificationPublishesNothing(t *testing.T) {
	registerSwapping()
	o := to("swapping", noGrid)
	o.Verify = true
	dst, summary, err := tryConvert(t, fixtures.Path(t, "hf/qwen3_moe"), o)
	if !errors.Is(err, moeckpt.ErrDifferent) || summary == nil || summary.Verification.OK() || summary.Published {
		t.Fatalf("got %v, %+v", err, summary)
	}
	if names := must.Get(filepath.Glob(dst + "*")); !slices.Equal(names, []string{dst + ".partial"}) {
		t.Errorf("found %v, want only the staging", names)
	}
}

// misreading is a layout with a bug that no weight shows: its config gives a token one expert.
type misreading struct{ layouts.Layout }

func (misreading) Name() string            { return "misreading" }
func (misreading) Detect(layouts.Dir) bool { return false }

func (s misreading) Place(m *model.Model, target layouts.Target) (*layouts.Output, error) {
	spec, changed := m.Spec.Clone(), *m
	for i := range spec.Layers {
		spec.Layers[i].MoE.Router.TopK = 1
	}
	changed.Spec, changed.Config = spec, must.Get(model.ConfigFor(spec, m.Config))
	return s.Layout.Place(&changed, target)
}

var registerMisreading = sync.OnceFunc(func() { layouts.Register(misreading{hf.Published}) })

func TestUnusedAllowLossyExcusesNothing(t *testing.T) {
	registerMisreading()
	o := to("misreading", noGrid)
	o.Verify, o.AllowLossy = true, true
	if _, _, err := tryConvert(t, fixtures.Path(t, "hf/qwen3_moe"), o); !errors.Is(err, moeckpt.ErrDifferent) {
		t.Errorf("got %v, want a difference", err)
	}
}

func TestSourceInTheStagingIsSpared(t *testing.T) {
	registerSwapping()
	o := to("swapping", noGrid)
	o.Verify = true
	dst, _, _ := tryConvert(t, fixtures.Path(t, "hf/qwen3_moe"), o)
	o = to("megatron", noGrid)
	o.Overwrite = true
	_, err := moeckpt.Convert(t.Context(), dst+".partial/data", dst, o)
	must.Fail(t, err, "part of the source")
}

func TestResumeNoticesAChangedSource(t *testing.T) {
	src, dst := fixtures.Copy(t, "hf/mixtral"), filepath.Join(t.TempDir(), "out")
	before := tree(t, src)
	ctx, cancel := context.WithCancel(t.Context())
	o := to("megatron", noGrid)
	o.Progress = func(string, int64, int64) { cancel() }
	if _, err := moeckpt.Convert(ctx, src, dst, o); !errors.Is(err, context.Canceled) || !maps.Equal(before, tree(t, src)) {
		t.Fatalf("got %v, want a cancelled run that left the source alone", err)
	}
	path := filepath.Join(src, "model.safetensors")
	later := must.Get(os.Stat(path)).ModTime().Add(1e9)
	must.OK(t, os.Chtimes(path, later, later))
	o.Resume = true
	_, err := moeckpt.Convert(t.Context(), src, dst, o)
	must.Fail(t, err, "source that has changed")
}
