package endtoend

import (
	"context"
	"flag"
	"fmt"
	"iter"
	"os"
	"path/filepath"
	"reflect"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/moeckpt/moeckpt"
	"github.com/moeckpt/moeckpt/internal/fixtures"
	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// specSource is a layout whose checkpoints are Specs in memory, so that a source can say what no config can.
type specSource struct {
	layouts.Layout
	specs sync.Map // by directory
}

var anySpec = new(specSource)

func (*specSource) Name() string            { return "any-spec" }
func (*specSource) Traits() layouts.Traits  { return layouts.Traits{} }
func (*specSource) Detect(layouts.Dir) bool { return false }

func (s *specSource) Open(_ context.Context, dir layouts.Dir, _ layouts.Hints) (*layouts.Checkpoint, error) {
	spec, _ := s.specs.Load(dir.Path("."))
	m := &model.Model{Spec: spec.(*model.Spec), Values: shard.Values{}}
	for p := range m.Spec.Params() {
		m.Values[p.String()] = shard.Constant(tensor.NewBlock(tensor.BF16, m.Spec.Shape(p)))
	}
	return &layouts.Checkpoint{Layout: s.Name(), Model: m}, nil
}

var registerAnySpec = sync.OnceFunc(func() { layouts.Register(anySpec) })

// roundTrip is what came of writing a Spec and reading it with no side file.
type roundTrip struct {
	refused bool
	// lost lists the settings that came back different, and told what the user heard on writing.
	lost, told []string
	// asked lists the keys that an export would ask for, instead of guessing them.
	asked []string
}

func writeAndRead(t *testing.T, spec *model.Spec, layout string) roundTrip {
	src, o := t.TempDir(), to(layout, layouts.Grid{})
	anySpec.specs.Store(src, spec.Clone())
	o.From, o.Jobs = anySpec.Name(), 1
	dst, summary, err := tryConvert(t, src, o)
	if err != nil {
		return roundTrip{refused: true}
	}
	must.OK(t, os.Remove(filepath.Join(dst, "moeckpt.json")))
	must.OK(t, os.RemoveAll(filepath.Join(dst, "moeckpt")))
	back, err := moeckpt.Open(t.Context(), dst, moeckpt.OpenOptions{})
	if err != nil {
		t.Errorf("what was written cannot be read: %v", err)
		return roundTrip{refused: true}
	}
	defer back.Close()
	got := back.Model.Spec.Clone()
	if got.VocabPadded && got.Vocab >= spec.Vocab { // The reader knows that it does not know.
		got.Vocab = spec.Vocab
	}
	got.VocabPadded = spec.VocabPadded
	result := roundTrip{told: summary.Warnings, asked: back.Model.Unknown}
	for _, difference := range spec.Differences(got) {
		result.lost = append(result.lost, layerNumber.ReplaceAllString(difference, ""))
	}
	return result
}

var layerNumber = regexp.MustCompile(`^(Layers|MTP)\[\d+\]`)

// leaves yields the path of every number, flag and word in a struct.
func leaves(structure reflect.Type) iter.Seq[string] {
	return func(yield func(string) bool) {
		for field := range structure.Fields() {
			paths := []string{field.Name}
			if field.Type.Kind() == reflect.Struct {
				paths = nil
				for inner := range leaves(field.Type) {
					paths = append(paths, field.Name+"."+inner)
				}
			}
			for _, path := range paths {
				if !yield(path) {
					return
				}
			}
		}
	}
}

var otherWords = map[reflect.Type][]string{
	reflect.TypeFor[model.QKNorm]():         {"", "per-head", "all-heads", "weightless"},
	reflect.TypeFor[model.ActivationKind](): {"swiglu", "clamped-swiglu", "limited-swiglu", "gelu-tanh", "squared-relu"},
	reflect.TypeFor[string]():               {"", "yarn", "llama3", "linear", "dynamic"},
}

// otherValues returns some values that a field does not have.
func otherValues(field reflect.Value) (values []any) {
	switch field.Kind() {
	case reflect.Bool:
		return []any{!field.Bool()}
	case reflect.Int:
		return []any{max(int(field.Int())*2, 2), int(field.Int()) / 2}
	case reflect.Float64:
		return []any{field.Float()*2 + 0.5}
	}
	for _, word := range otherWords[field.Type()] {
		if word != field.String() {
			values = append(values, word)
		}
	}
	return values
}

func fieldAt(structure any, path string) reflect.Value {
	field := reflect.ValueOf(structure).Elem()
	for name := range strings.SplitSeq(path, ".") {
		field = field.FieldByName(name)
	}
	return field
}

// variations returns, by name, the valid Specs that differ from base in one field: of the Spec itself, of
// all its layers, or of its last layer alone.
func variations(base *model.Spec, path string) map[string]*model.Spec {
	specs := map[string]*model.Spec{}
	add := func(name string, change func(spec *model.Spec)) {
		spec := base.Clone()
		if change(spec); spec.Normalise() == nil && !spec.Equal(base) {
			specs[name] = spec
		}
	}
	set := func(structure any, path string, value any) {
		field := fieldAt(structure, path)
		field.Set(reflect.ValueOf(value).Convert(field.Type()))
	}
	last := len(base.Layers) - 1
	switch inLayer, isOfLayer := strings.CutPrefix(path, "Layer."); {
	case path == "Layers":
		add(path, func(spec *model.Spec) { spec.Layers = append(spec.Layers, spec.Layers[last]) })
	case path == "MTP":
		add(path, func(spec *model.Spec) { spec.MTP = append(spec.MTP, spec.Layers[last]) })
	case isOfLayer:
		for _, value := range otherValues(fieldAt(&base.Layers[last], inLayer)) {
			add(fmt.Sprint(path, "=", value), func(spec *model.Spec) {
				for i := range len(spec.Layers) + len(spec.MTP) {
					set(spec.Layer(i), inLayer, value)
				}
			})
			add(fmt.Sprint("last ", path, "=", value), func(spec *model.Spec) { set(&spec.Layers[last], inLayer, value) })
		}
	default:
		for _, value := range otherValues(fieldAt(base, path)) {
			add(fmt.Sprint(path, "=", value), func(spec *model.Spec) { set(spec, path, value) })
		}
	}
	return specs
}

var everyModel = flag.Bool("every-model", false, "vary each setting in every model that has it, not only in the first")

// A new field of the Spec joins this test by itself, and fails it until each layout has dealt with it.
func TestEverySettingSurvivesOrIsNamed(t *testing.T) {
	registerAnySpec()
	paths := slices.Collect(leaves(reflect.TypeFor[model.Spec]()))
	for path := range leaves(reflect.TypeFor[model.Layer]()) {
		paths = append(paths, "Layer."+path)
	}
	var bases []*model.Spec
	for _, name := range []string{
		"hf/qwen3_moe", "hf/qwen3_moe-tied-yarn", "hf/deepseek_v3", "hf/gpt_oss", "hf/llama4_text", "hf/longcat_flash",
		"nanotron/qwen2moe-tied-hf", "nanotron/llamoe-logical", "dense/hf/llama", "sparse/hf/glm_moe_dsa", "sparse/hf/deepseek_v4", "linear/hf/qwen3_5_moe_text", "linear/hf/nemotron_h",
		"bridged/hf/mimo_v2_flash", "bridged/hf/gemma4_text",
	} {
		config := must.Get(model.ParseConfig(must.Get(os.ReadFile(filepath.Join(fixtures.Path(t, name), "config.json")))))
		spec := must.Get(config.Spec())
		if spec.Layers[0].Mamba != (model.Mamba{}) {
			slices.Reverse(spec.Layers)
		}
		spec.Layers = spec.Layers[max(len(spec.Layers)-2, 0):]
		if spec.Layers[0].DeltaNet != (model.DeltaNet{}) { // the variations start from the last layer
			slices.Reverse(spec.Layers)
			spec.MTP = nil
		}
		bases = append(bases, spec)
	}
	llama3 := bases[0].Clone()
	for i := range llama3.Layers {
		llama3.Layers[i].Attention.Rope.Scaling = model.RopeScaling{Kind: "llama3", Factor: 8, OriginalPositions: 8192, LowFreqFactor: 1, HighFreqFactor: 4}
	}
	bases = append(bases, llama3)
	for _, path := range paths {
		if !slices.ContainsFunc(bases, func(base *model.Spec) bool { return len(variations(base, path)) > 0 }) {
			t.Errorf("no model here can vary %s", path)
		}
	}
	for _, layout := range builtinLayouts {
		t.Run(layout.Name(), func(t *testing.T) {
			t.Parallel()
			survived, varied := 0, map[string]bool{}
			for _, base := range bases {
				before := writeAndRead(t, base, layout.Name())
				if before.refused {
					continue
				}
				for _, path := range paths {
					if varied[path] && !*everyModel {
						continue
					}
					for name, spec := range variations(base, path) {
						varied[path] = true
						after := writeAndRead(t, spec, layout.Name())
						lost := without(after.lost, before.lost)
						if !after.refused && len(lost) == 0 {
							survived++
						} else if len(lost) > 0 && len(without(after.told, before.told))+len(without(after.asked, before.asked)) == 0 {
							t.Errorf("%s is lost in silence: %q (the export asks for %q)", name, lost, after.asked)
						}
					}
				}
			}
			if survived < 5 {
				t.Errorf("only %d variations were written and read back", survived)
			}
		})
	}
}

func without(all, known []string) []string {
	return slices.DeleteFunc(slices.Clone(all), func(text string) bool { return slices.Contains(known, text) })
}

// Megatron builds an MTP layer like the last layer, which in a Qwen3.5 of another depth is a delta net.
func TestAnMTPLayerMayBeADeltaNet(t *testing.T) {
	registerAnySpec()
	config := must.Get(os.ReadFile(filepath.Join(fixtures.Path(t, "linear/hf/qwen3_5_moe_text"), "config.json")))
	spec := must.Get(must.Get(model.ParseConfig(config)).Spec())
	spec.Layers, spec.MTP = append(spec.Layers, spec.Layers[0]), []model.Layer{spec.Layers[0]}
	if got := writeAndRead(t, spec, "megatron"); got.refused || len(got.lost) > 0 {
		t.Errorf("%+v", got)
	}
}
