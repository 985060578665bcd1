package quantised_test

import (
	"slices"
	"strings"
	"testing"

	"github.com/moeckpt/moeckpt"
	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/verify"
)

func TestANaNScaleIsAFinding(t *testing.T) {
	src := t.TempDir() + "/model"
	must.Get(moeckpt.Synth(t.Context(), src, moeckpt.SynthOptions{Like: "tiny", Layers: 1, RunOptions: moeckpt.RunOptions{NoSync: true}}))
	for _, format := range []string{"fp8", "mxfp8", "mxfp4", "nvfp4", "int4"} {
		const module = "model.layers.0.mlp.experts.3.up_proj"
		broken := altered(t, convert(t, src, options{Edits: edits{Quantize: format}}), func(_ object, all tensors) {
			for name, block := range all {
				if strings.HasPrefix(name, module) && strings.Contains(name, "scale") && block.Shape.Elements() > 1 || name == module+".weight_scale_inv" {
					copy(block.Data, "\xff\xff\xff\xff")
				}
			}
		})
		for _, test := range []struct {
			a, b   string
			checks []verify.Check
		}{{src, broken, nil}, {src, broken, []verify.Check{verify.CheckTensors}}, {broken, "", nil}} {
			report, err := moeckpt.Verify(t.Context(), test.a, test.b, moeckpt.VerifyOptions{Checks: test.checks, Device: "cpu", Quantized: test.b != "", Tokens: 8})
			if err != nil || !slices.ContainsFunc(report.Findings, func(f verify.Finding) bool { return strings.HasPrefix(f.Tensor, module) }) {
				t.Errorf("%s: want a finding in %s, got %+v (%v)", format, module, report, err)
			}
		}
	}
}
