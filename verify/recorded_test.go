package verify_test

import (
	"encoding/binary"
	"fmt"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/moeckpt/moeckpt"
	"github.com/moeckpt/moeckpt/internal/fixtures"
	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/kernels/cpu"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/verify"
)

// twinOf returns the fixture that has the recording for another, or "" if that cannot be run.
func twinOf(name string) string {
	dir, base := path.Split(name)
	family, _, _ := strings.Cut(base, "-")
	switch {
	case family == "bloom" || strings.HasSuffix(name, "-lossy") || strings.HasSuffix(name, "-aborted"):
		return ""
	case strings.HasSuffix(name, "-fp8") || strings.HasSuffix(name, "-mxfp4"):
		return name + "-dequantised"
	case dir == "hf/":
		return name
	case family == "llamoe":
		return "nanotron/llamoe-logical"
	case strings.HasPrefix(base, "qwen2moe-tied"):
		return "nanotron/qwen2moe-tied-hf"
	case family == "qwen2moe":
		return "hf/qwen2_moe"
	}
	return "hf/" + family
}

var logitsOnly = map[string]bool{"hf/llama4-multimodal": true, "nanotron/qwen2moe-tied-hf": true}

// worstRecorded checks a subject against a recording, and returns its errors in MoE outputs and in logits.
func worstRecorded(t *testing.T, device kernels.Device, s *verify.Subject, twin string) (moe, logits verify.Measure) {
	t.Helper()
	report := run(t, s, nil, verify.Options{Checks: forwardChecks, Device: on(device), Expect: recordingOf(t, twin)})
	wantOK(t, report)
	blocks := report.Forward.Outer
	for _, layer := range report.Forward.Layers {
		blocks = append(blocks, layer.Blocks...)
	}
	for _, b := range blocks {
		if b.Name == "recorded logits" {
			logits = b.Error
		} else {
			moe = max(moe, b.Error)
		}
	}
	// Exact agreement with another implementation would mean that nothing was compared.
	if !((moe > 0 || logitsOnly[twin]) && moe < 1e-5 && logits > 0 && logits < 1e-4) {
		t.Errorf("%s: MoE error %v, want under 1e-5; logits error %v, want under 1e-4", s.Name, moe, logits)
	}
	return moe, logits
}

func TestFixturesMatchTheirRecordings(t *testing.T) {
	onEachDevice(t, func(t *testing.T, device kernels.Device) {
		var worstMoE, worstLogits verify.Measure
		for _, pattern := range []string{"hf/*", "grouped/*", "megatron/*", "mindspeed/*", "nanotron/*"} {
			for _, name := range fixtures.Glob(t, pattern) {
				twin := twinOf(name)
				if twin == "" {
					continue
				}
				t.Run(name, func(t *testing.T) {
					config := ""
					if !strings.HasPrefix(name, "hf/") {
						config = fixtures.Path(t, twin)
					}
					moe, logits := worstRecorded(t, device, open(t, fixtures.Path(t, name), config), twin)
					worstMoE, worstLogits = max(worstMoE, moe), max(worstLogits, logits)
				})
			}
		}
		t.Logf("worst MoE error %v, worst logits error %v", worstMoE, worstLogits)
	})
}

func TestConversionsMatchTheRecordings(t *testing.T) {
	twins := slices.Concat(fixtures.Glob(t, "hf/*"), []string{"nanotron/llamoe-logical", "nanotron/qwen2moe-tied-hf"})
	twins = slices.DeleteFunc(twins, func(name string) bool { return twinOf(name) != name })
	legacy := to("megatron", layouts.Grid{TP: 2, EP: 2})
	legacy.Dialect.Experts = "legacy-grouped"
	onEachDevice(t, func(t *testing.T, device kernels.Device) {
		for _, target := range []struct {
			options moeckpt.ConvertOptions
			holds   int // at least, of the twins
		}{
			{to("hf-fused", layouts.Grid{}), len(twins) - 1},
			{to("megatron", layouts.Grid{TP: 4, PP: 2, EP: 2, ETP: 1}), 15},
			{legacy, 12},
			{to("megatron-dist", layouts.Grid{}), 15},
			{to("mindspeed", layouts.Grid{TP: 2, EP: 2}), 5},
			{to("nanotron", layouts.Grid{TP: 2}), 3},
		} {
			held := 0
			for _, twin := range twins {
				dst, err := tryConvert(t, fixtures.Path(t, twin), target.options)
				if err != nil {
					continue // The framework cannot run this model.
				}
				held++
				t.Run(fmt.Sprint(twin, " to ", target.options.To), func(t *testing.T) { worstRecorded(t, device, open(t, dst, ""), twin) })
			}
			if held < target.holds {
				t.Errorf("%s %v took %d models, want %d", target.options.To, target.options.Grid, held, target.holds)
			}
		}
	})
}

func TestAnotherModelsRecordingFails(t *testing.T) {
	report := run(t, fixture(t, "hf/qwen3_moe"), nil, verify.Options{Expect: recordingOf(t, "hf/mixtral")})
	wantText(t, report, false, "layer 0 recorded moe", "recorded logits")
}

func TestDumpServesAsBaseline(t *testing.T) {
	onEachDevice(t, func(t *testing.T, device kernels.Device) {
		for _, checks := range [][]verify.Check{nil, {verify.CheckMoE}} {
			baseline := filepath.Join(t.TempDir(), "baseline.safetensors")
			wantOK(t, run(t, fixture(t, "hf/deepseek_v3"), nil, verify.Options{Checks: checks, Device: on(cpu.New(0)), Dump: baseline}))

			later := converted(t, "hf/deepseek_v3", to("megatron", layouts.Grid{TP: 2, EP: 2}))
			o := verify.Options{Device: on(device), Expect: baseline, Seed: 7}
			wantText(t, run(t, later, nil, o), true, "matches "+baseline, "0 of 72 tokens rerouted")
			wantOK(t, run(t, fixture(t, "hf/deepseek_v3"), later, o))

			faulty := withLayer(later, 2, func(l *verify.Layer) { l.MoE.Router = swapped(l.MoE.Router, 0, 3) })
			wantText(t, run(t, faulty, nil, o), false, "layer 2 moe, router", "layer 2 recorded moe")
		}
	})
}

func TestBadRecordingsAreRefused(t *testing.T) {
	entry := func(name, dtype, shape string, start, end int) string {
		return fmt.Sprintf(`%q:{"dtype":%q,"shape":[%s],"data_offsets":[%d,%d]}`, name, dtype, shape, start, end)
	}
	pair := func(layer, width int) string {
		name, shape := fmt.Sprintf("layers.%d.moe.", layer), fmt.Sprint("1,", width)
		return entry(name+"input", "F32", shape, 0, 4*width) + "," + entry(name+"output", "F32", shape, 4*width, 8*width)
	}
	for _, c := range []struct {
		entries string
		size    int
		want    string
	}{
		{`"`, 0, "not a safetensors file"},
		{entry("logits", "F32", "1,4", 0, 16), 8, "not a safetensors file"},
		{entry("other", "F32", "1", 0, 4), 4, "neither input_ids"},
		{entry("logits", "F32", "1,4", 0, 16), 16, "input_ids has 0 tokens"},
		{entry("logits", "F32", "", 0, 4), 4, "a row for each token"},
		{entry("logits", "F32", "0,18446744073709551615", 0, 0), 0, "logits"},
		{entry("input_ids", "U8", "1,4", 0, 4), 4, "dtype U8"},
		{entry("input_ids", "I32", "1,1", 0, 4) + "," + entry("logits", "F32", "1,1,1", 4, 8), 8, "the vocabulary has 0 to 202"},
		{entry("layers.0.moe.input", "F32", "1,32", 0, 128), 128, "want both"},
		{pair(9, 32), 256, "layer 9"},
		{pair(0, 16), 128, "16 wide"},
	} {
		header := "{" + c.entries + "}"
		data := slices.Concat(binary.LittleEndian.AppendUint64(nil, uint64(len(header))), []byte(header), slices.Repeat([]byte{1}, c.size))
		file := filepath.Join(t.TempDir(), "bad.safetensors")
		must.OK(t, os.WriteFile(file, data, 0o644))
		_, err := verify.Run(t.Context(), fixture(t, "hf/qwen3_moe"), nil, verify.Options{Expect: file})
		must.Fail(t, err, c.want)
		must.Fail(t, err, file)
	}
}
