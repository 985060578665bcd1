package megatron_test

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/moeckpt/moeckpt/internal/fixtures"
	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/tensor"
	"github.com/moeckpt/moeckpt/verify"
)

// Only Megatron-Bridge builds these families, so its imports are their fixtures.
func TestFamiliesThatNeedBridge(t *testing.T) {
	for family, c := range map[string]struct {
		warning string
		// drop is what Bridge leaves out of the twin.
		drop []string
	}{
		"ernie4_5_moe":  {warning: "scores with a sigmoid", drop: []string{"mtp.*"}},
		"mimo_v2_flash": {warning: "provider for MiMo-V2"},
		"gemma4":        {warning: "provider for Gemma 4"},
	} {
		t.Run(family, func(t *testing.T) {
			t.Parallel()
			published, saved := fixtures.Path(t, "bridged/hf/"+family), fixtures.Path(t, "bridge/"+family+"-import")
			o := options{To: "hf"}
			o.Drop = c.drop
			want, got := open(t, convert(t, published, o), ""), open(t, saved, published+"/config.json")
			recorded := verify.Options{Expect: filepath.Join(published, "expected.safetensors")}
			wantSame(t, got, want, recorded)
			warnings := strings.Join(got.Warnings, "\n")
			if wantText(t, warnings, c.warning); strings.Contains(warnings, "does not know") {
				t.Error(warnings)
			}

			written := convert(t, want.Path, options{To: "megatron-dist", Dialect: dialect{VocabMultiple: 1}})
			must.OK(t, errors.Join(os.RemoveAll(written+"/moeckpt"), os.Remove(written+"/moeckpt.json")))
			if out, err := tryConvert(t, written, options{To: "hf"}); family == "ernie4_5_moe" {
				must.Fail(t, err, "--config")
				wantText(t, string(must.Get(os.ReadFile(want.Path+"/config.json"))), `"num_nextn_predict_layers": 0,`)
			} else {
				must.OK(t, err)
				wantSameFunction(t, open(t, out, ""), want, verify.Options{Expect: recorded.Expect, Checks: []verify.Check{verify.CheckLogits}})
			}

			ours, ourObjects := distWeights(written)
			theirs, theirObjects := distWeights(saved)
			for name := range theirs {
				if text := strings.TrimPrefix(name, "language_model."); !strings.Contains(name, "vision") {
					wantWeights(t, map[string]tensor.Block{name: ours[text]}, map[string]tensor.Block{name: theirs[name]})
				}
			}
			for _, name := range theirObjects {
				if strings.Contains(name, "_extra_state") && !slices.Contains(ourObjects, strings.TrimPrefix(name, "language_model.")) {
					t.Errorf("the object %s is missing", name)
				}
			}
		})
	}
}
