package megatron_test

import (
	"bytes"
	"maps"
	"os"
	"path"
	"path/filepath"
	"reflect"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/moeckpt/moeckpt/formats/pickle"
	"github.com/moeckpt/moeckpt/internal/fixtures"
	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/tensor"
	"github.com/moeckpt/moeckpt/verify"
)

// A fixture was written by the real framework. Its name says how.
type fixture struct {
	path, family string
	options
}

func eachFixture(t *testing.T, test func(*testing.T, fixture)) {
	for _, name := range slices.Concat(fixtures.Glob(t, "megatron/*"), fixtures.Glob(t, "dense/megatron/*"), fixtures.Glob(t, "mindspeed/*")) {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			test(t, parseFixture(t, name))
		})
	}
}

func parseFixture(t *testing.T, name string) fixture {
	words := strings.Split(path.Base(name), "-")
	has := func(word string) bool { return slices.Contains(words, word) }
	size := func(axis string, unnamed int) int {
		if match := regexp.MustCompile("-" + axis + `(\d+)`).FindStringSubmatch(name); match != nil {
			return must.Get(strconv.Atoi(match[1]))
		}
		return unnamed
	}
	f := fixture{path: fixtures.Path(t, name), family: words[0]}
	f.To, f.Dialect = path.Base(path.Dir(name)), dialect{Impl: "local", Experts: "sequential"}
	f.Grid = grid{TP: size("tp", 1), PP: size("pp", 1), VPP: size("vpp", 1), EP: size("ep", 1), ETP: size("etp", size("tp", 1))}
	if has("uneven") {
		f.Grid.PPLayers = []int{1, 3}
	}
	if has("torch_dist") {
		f.To = "megatron-dist"
	}
	if has("extend") {
		f.Dialect.TPExtendEP = new(true)
	}
	switch {
	case has("grouped") && f.To == "mindspeed":
		f.Dialect.Experts = "legacy-grouped"
	case has("grouped"):
		f.Dialect = dialect{Impl: "te", Experts: "te-grouped"}
	case has("te"):
		f.Dialect.Impl = "te"
	}
	if slices.Contains(denseFamilies, f.family) {
		f.Dialect.Experts = ""
	}
	if f.To != "mindspeed" {
		f.Dialect.VocabMultiple = 128
	}
	return f
}

func TestFixtureIsItsTwin(t *testing.T) {
	eachFixture(t, func(t *testing.T, f fixture) {
		want := open(t, twin(t, f.family), "")
		got := open(t, f.path, want.Path)
		if got.Layout != f.To || !reflect.DeepEqual(got.Grid, f.Grid) || !reflect.DeepEqual(got.Dialect, f.Dialect) {
			t.Errorf("found %s %v %+v; want %s %v %+v", got.Layout, got.Grid, got.Dialect, f.To, f.Grid, f.Dialect)
		}
		wantSame(t, got, want, verify.Options{Expect: filepath.Join(want.Path, "expected.safetensors")})

		o := options{To: "hf"}
		o.Config = want.Path
		wantSame(t, want, open(t, convert(t, f.path, o), ""), verify.Options{Checks: []verify.Check{verify.CheckTensors}})
	})
}

func TestArgsAloneGiveTheArchitectureOrSayWhatTheyLack(t *testing.T) {
	lacks := map[string][]string{
		"gpt_oss":     {"rope_scaling"},
		"llama4_text": {"attention_chunk_size", "attn_temperature_tuning"},
		"mindspeed":   {"rope_theta", "rope_scaling"},
	}
	eachFixture(t, func(t *testing.T, f fixture) {
		got, want := open(t, f.path, "").Model, open(t, twin(t, f.family), "").Model
		unknown := slices.Concat(lacks[f.family], lacks[f.To])
		if !slices.Equal(got.Unknown, unknown) {
			t.Errorf("unknown: %v; want %v", got.Unknown, unknown)
		}
		out, err := tryConvert(t, f.path, options{To: "hf"})
		if len(unknown) > 0 {
			must.Fail(t, err, unknown[0], "--config")
		} else if err != nil || !got.Spec.Equal(want.Spec) {
			t.Errorf("export: %v; differences: %v", err, got.Spec.Differences(want.Spec))
		} else if exported := open(t, out, ""); exported.Model.Config.Family() != want.Config.Family() {
			t.Errorf("exported as %s", exported.Model.Config.Family())
		} else {
			wantSame(t, open(t, twin(t, f.family), ""), exported, tensorsOnly)
		}
	})
}

func TestTwinBecomesTheFixture(t *testing.T) {
	eachFixture(t, func(t *testing.T, f fixture) {
		wantFixture(t, convert(t, twin(t, f.family), f.options), f)
	})
}

// wantFixture requires an output to store what the framework stored, bit for bit.
func wantFixture(t *testing.T, out string, f fixture) {
	t.Helper()
	if f.To != "megatron-dist" {
		wantWeights(t, torchWeights(out), torchWeights(f.path))
		return
	}
	got, gotObjects := distWeights(out)
	want, wantObjects := distWeights(f.path)
	// We write the norm before an MoE block under both layer specs' names, and a fixture has one.
	maps.DeleteFunc(got, func(name string, _ tensor.Block) bool {
		_, wanted := want[name]
		return !wanted && (strings.HasSuffix(name, "pre_mlp_layernorm.weight") || strings.HasSuffix(name, "mlp.linear_fc1.layer_norm_weight"))
	})
	wantWeights(t, got, want)
	for _, name := range wantObjects {
		if !slices.Contains(gotObjects, name) {
			t.Errorf("the object %s is missing", name)
		}
	}
}

func wantWeights(t *testing.T, got, want map[string]tensor.Block) {
	t.Helper()
	if len(want) == 0 || len(got) != len(want) {
		t.Errorf("%d tensors; want %d", len(got), len(want))
	}
	for name, w := range want {
		// A router that is published in F32 is kept so, though Megatron saves it in BF16.
		if g := got[name]; strings.HasSuffix(name, "router.weight") && g.DType == tensor.F32 && w.DType == tensor.BF16 {
			w = kernels.FloatBlock(kernels.Floats(w), w.Shape)
		}
		if g := got[name]; g.DType != w.DType || !g.Shape.Equal(w.Shape) || !bytes.Equal(g.Data, w.Data) {
			t.Fatalf("%s: %v %v; want %v %v with the same bytes", name, g.DType, g.Shape, w.DType, w.Shape)
		}
	}
}

func TestMindSpeedArgsAreThoseOfItsConverter(t *testing.T) {
	// Paths, and constants that differ from one of the converter's models to the next.
	incidental := []string{"hf_path", "load_dir", "save_dir", "global_batch_size", "group_query_attention", "moe_layer_freq"}
	for _, name := range fixtures.Glob(t, "mindspeed/*") {
		f := parseFixture(t, name)
		got := argsIn(readTorch(rankFiles(convert(t, twin(t, f.family), f.options))[0]))
		for _, want := range argsIn(readTorch(rankFiles(f.path)[0])).Entries {
			key := want.Key.(string)
			if value, _ := got.Get(key); !slices.Contains(incidental, key) && !reflect.DeepEqual(value, want.Value) {
				t.Errorf("%s: %s is %v; want %v", name, key, value, want.Value)
			}
		}
	}
}

// The converter's way back asks whether some args are there at all.
func TestMindSpeedArgsThatCountByTheirPresence(t *testing.T) {
	argsOf := func(source string) *pickle.Dict {
		return argsIn(readTorch(rankFiles(convert(t, source, options{To: "mindspeed"}))[0]))
	}
	for family, want := range map[string]bool{"qwen3_moe": false, "glm4_moe": true, "longcat_flash": true} {
		if _, got := argsOf(twin(t, family)).Get("router_bias"); got != want {
			t.Errorf("%s: router_bias is there: %v; want %v, as the model has a selection bias or not", family, got, want)
		}
	}

	// This config relies on the family's default of 4. The converter would assume 8 and cut QKV wrongly.
	source := fixtures.Copy(t, "hf/qwen3_moe")
	config := string(must.Get(os.ReadFile(filepath.Join(source, "config.json"))))
	write(source, "config.json", strings.Replace(config, "num_key_value_heads", "unused", 1))
	if got, _ := argsOf(source).Get("num_key_value_heads"); got != 4 {
		t.Errorf("num_key_value_heads is %v; want 4", got)
	}
}

func TestOptimizerStateIsReported(t *testing.T) {
	eachFixture(t, func(t *testing.T, f fixture) {
		bytesBy := map[string]int64{}
		for _, omitted := range open(t, f.path, "").Omitted {
			bytesBy[omitted.Rule] += omitted.Bytes
			if omitted.Optimizer != (omitted.Rule == "optimizer state") {
				t.Errorf("%+v", omitted)
			}
		}
		// Adam keeps three floats for each of about 110,000 parameters.
		if saved := strings.HasSuffix(f.path, "-optim"); saved != (bytesBy["optimizer state"] > 1e6) {
			t.Errorf("omitted: %v", bytesBy)
		}
		if f.To != "mindspeed" && (bytesBy["RNG state"] == 0 || bytesBy["vocabulary padding"] == 0) {
			t.Errorf("omitted: %v", bytesBy)
		}
	})
}
