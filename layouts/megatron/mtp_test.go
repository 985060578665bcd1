package megatron_test

import (
	"bytes"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/moeckpt/moeckpt"
	"github.com/moeckpt/moeckpt/internal/fixtures"
	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/verify"
)

// wantMTPLogits holds a checkpoint against its twin, and both against the recording of the twin's MTP layer.
// Megatron-Bridge computed those of EXAONE and MiMo. ERNIE's is of transformers' layers, wired as PaddleFormers trains them.
func wantMTPLogits(t *testing.T, twin, got *moeckpt.Checkpoint) {
	t.Helper()
	report := compare(t, twin, got, verify.Options{Expect: fixtures.Path(t, "mtp/"+twin.Model.Config.Family()+".safetensors")})
	var text bytes.Buffer
	must.OK(t, report.WriteText(&text))
	if !report.OK() || !strings.Contains(text.String(), "recorded mtp logits") || strings.Contains(text.String(), "not exercised") {
		t.Errorf("%s:\n%s", got.Path, &text)
	}
}

func TestDenseMTPLayers(t *testing.T) {
	for name, why := range map[string]string{
		"families/hf/exaone_moe": "they are dense", "bridged/hf/ernie4_5_moe": "they share the model's final norm", "bridged/hf/mimo_v2_flash": "",
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			twin, warnings := open(t, fixtures.Path(t, name), ""), ""
			o := options{To: "megatron", Grid: grid{TP: 2, EP: 2}}
			o.Warn = func(warning string) { warnings += warning }
			written := convert(t, twin.Path, o)
			if aside := strings.Contains(warnings, "return on export: "+why); aside != (why != "") || aside == strings.Contains(flagsOf(written), "--mtp-num-layers") {
				t.Errorf("warnings: %s\nflags: %s", warnings, flagsOf(written))
			}
			wantMTPLogits(t, twin, open(t, written, ""))

			export := convert(t, convert(t, written, options{Grid: grid{TP: 1}}), options{To: "hf"})
			wantMTPLogits(t, twin, open(t, export, ""))
			if got := must.Get(os.ReadFile(filepath.Join(export, "config.json"))); name != "bridged/hf/mimo_v2_flash" && !bytes.Equal(got, twin.Model.Config.Bytes()) {
				t.Errorf("the config came back as %s", got)
			}
			if why != "" {
				wantText(t, strings.Join(open(t, foreign(written), twin.Path).Warnings, "\n"), "num_nextn_predict_layers is 0, not 1")
			}
		})
	}
}

func TestExaoneMTPInBridge(t *testing.T) {
	twin, saved := open(t, fixtures.Path(t, "families/hf/exaone_moe"), ""), fixtures.Path(t, "mtp/exaone_moe-import")
	got := open(t, saved, twin.Path)
	if wantMTPLogits(t, twin, got); len(got.Warnings) != 1 {
		t.Errorf("want one warning, of the provider: %q", got.Warnings)
	}
	ours, _ := distWeights(convert(t, twin.Path, options{To: "bridge"}))
	theirs, _ := distWeights(saved)
	for name := range ours {
		if _, ok := theirs[name]; !ok && strings.HasSuffix(name, "linear_fc1.layer_norm_weight") { // for the local spec
			delete(ours, name)
		}
	}
	wantWeights(t, ours, theirs)

	windowed := variantOf(t, twin.Path, map[string]any{"mtp_layer_types": []string{"sliding_attention"}, "mtp_sliding_windows": []int{7}})
	export := convert(t, foreign(convert(t, windowed, options{To: "bridge"})), options{To: "hf"})
	if spec := open(t, export, "").Model.Spec; spec.MTP[0] != spec.Layers[0] {
		t.Errorf("the MTP layer is %+v, want it like the first", spec.MTP[0])
	}
}

func TestStateOfMTPLayersWithNoPlaceIsRefused(t *testing.T) {
	run := filepath.Join(t.TempDir(), "run")
	must.Get(moeckpt.Synth(t.Context(), run, moeckpt.SynthOptions{
		Like: fixtures.Path(t, "families/hf/exaone_moe"), To: "bridge", WithOptimizer: true, RunOptions: moeckpt.RunOptions{NoSync: true},
	}))
	o := options{To: "megatron-dist"}
	o.WithOptimizer = true
	_, err := tryConvert(t, run, o)
	must.Fail(t, err, "optimizer state of the MTP layers", "--weights-only")
}
