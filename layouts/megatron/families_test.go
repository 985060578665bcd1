package megatron_test

import (
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/moeckpt/moeckpt"
	"github.com/moeckpt/moeckpt/internal/fixtures"
	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/verify"
)

// needsConfig gives, for each twin whose args do not say enough, a word of the refusal to export it without --config.
var needsConfig = map[string]string{}

// Each fixture is named after its twin, and ends in -mtp if it holds the twin's MTP layer.
func TestFamilyFixtures(t *testing.T) {
	for _, name := range fixtures.OfFamilies(t, "megatron/*") {
		t.Run(path.Base(name), func(t *testing.T) {
			t.Parallel()
			f := parseFixture(t, name)
			twinName, _, _ := strings.Cut(path.Base(name), "-torch")
			published := fixtures.Path(t, path.Join(name, "../../hf", twinName))
			want, got := open(t, published, ""), open(t, f.path, published)
			if len(want.Model.Spec.MTP) > 0 && !strings.HasSuffix(name, "-mtp") {
				o := options{To: "hf"}
				o.Drop = []string{"mtp.*"}
				want = open(t, convert(t, published, o), "")
			}
			recorded := verify.Options{Expect: filepath.Join(published, "expected.safetensors"), Checks: []verify.Check{verify.CheckTensors, verify.CheckLogits}}
			wantSame(t, got, want, recorded)

			export := options{To: "hf"}
			export.Config = published
			exported := open(t, convert(t, f.path, export), "")
			wantSame(t, want, exported, tensorsOnly)
			for name, value := range want.Model.Values {
				if got := exported.Model.Values[name].DType(); got != value.DType() {
					t.Errorf("%s is exported as %v, and published as %v", name, got, value.DType())
				}
			}

			if len(want.Model.Carried) > 0 { // a tower, which only --config gives back
				o := options{To: "hf"}
				o.Drop = want.Model.Carried
				want = open(t, convert(t, want.Path, o), "")
			}
			if out, err := tryConvert(t, f.path, options{To: "hf"}); needsConfig[twinName] != "" {
				must.Fail(t, err, needsConfig[twinName], "--config")
			} else {
				must.OK(t, err)
				wantSameFunction(t, open(t, out, ""), want, recorded)
			}

			if !slices.ContainsFunc(want.Model.Spec.Layers, func(l model.Layer) bool { return l.MoE.Experts > 0 }) {
				f.Dialect.Experts = ""
			}
			wantFixture(t, convert(t, want.Path, f.options), f)
		})
	}
}

// wantSameFunction is wantSame for an export whose config had to be made from args, which lack the context length.
func wantSameFunction(t *testing.T, got, want *moeckpt.Checkpoint, o verify.Options) {
	t.Helper()
	got.Model.Spec.MaxPositions = want.Model.Spec.MaxPositions
	wantSame(t, got, want, o)
}

func TestAnExportSaysWhatItCouldNotKnow(t *testing.T) {
	minimax := variantOf(t, fixtures.Path(t, "families/hf/minimax_m2"), map[string]any{"num_attention_heads": 2, "num_key_value_heads": 2})
	_, err := tryConvert(t, foreign(convert(t, minimax, options{To: "megatron", Grid: grid{TP: 2}})), options{To: "hf"})
	must.Fail(t, err, "spans all heads", "--config")

	for _, c := range []struct{ src, config, warning string }{
		{"linear/megatron/qwen3_next-torch-tp2-ep2-etp1-grouped-mtp", "", "of the family qwen3_5_moe_text, but others fit the checkpoint and compute the same (qwen3_next)"},
		{"bridge/qwen3_moe-import", fixtures.Path(t, "hf/qwen3_moe-tied-yarn"), `keeping the config's rope_scaling of type "yarn"`},
	} {
		o, warnings := options{To: "hf"}, ""
		o.Config, o.Warn = c.config, func(warning string) { warnings += warning }
		convert(t, fixtures.Path(t, c.src), o)
		wantText(t, warnings, c.warning)
	}
}

func TestRoutersThatLoadingRoundsAreCounted(t *testing.T) {
	published := fixtures.Copy(t, "families/hf/minimax_m2")
	warnings := func() (all string) {
		o := options{To: "megatron"}
		o.Warn = func(warning string) { all += warning }
		convert(t, published, o)
		return all
	}
	if strings.Contains(warnings(), "router") {
		t.Errorf("bfloat16 holds these routers, but: %s", warnings())
	}
	router := shard.Views(open(t, published, "").Model.Values[model.Param{Role: model.RouterWeight}.String()])[0]
	file := must.Get(os.OpenFile(router.File.Name(), os.O_WRONLY, 0))
	must.Get(file.WriteAt([]byte{1}, router.Offset))
	must.OK(t, file.Close())
	wantText(t, warnings(), "bfloat16 cannot hold 1 of the", "values in the router of layer 0")
}
