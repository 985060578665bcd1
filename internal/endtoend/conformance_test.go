package endtoend

import (
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/moeckpt/moeckpt"
	"github.com/moeckpt/moeckpt/internal/fixtures"
	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/model"
)

var update = flag.Bool("update", false, "rewrite the table of families in docs/layouts.md")

// The registries as they are before any test adds to them.
var (
	builtinLayouts  = slices.DeleteFunc(layouts.All(), func(l layouts.Layout) bool { return l.Traits().ReadOnly })
	builtinFamilies = model.Families()
)

// twins lists, by family, the models with outputs that a real framework recorded. The first is the plain one.
func twins(t *testing.T) map[string][]string {
	byFamily := map[string][]string{}
	for _, name := range slices.Concat(fixtures.Glob(t, "hf/*"), fixtures.Glob(t, "dense/hf/*"), fixtures.OfFamilies(t, "hf/*"), fixtures.Glob(t, "bridged/hf/*"),
		[]string{"nanotron/llamoe-logical", "nanotron/qwen2moe-tied-hf"}) {
		dir := fixtures.Path(t, name)
		if _, err := os.Stat(filepath.Join(dir, "expected.safetensors")); err != nil || strings.HasSuffix(name, "-fused") {
			continue
		}
		modelType := config(t, dir)["model_type"].(string)
		for _, family := range builtinFamilies {
			if family.Name == modelType || slices.Contains(family.ModelTypes, modelType) {
				byFamily[family.Name] = append(byFamily[family.Name], dir)
			}
		}
	}
	for _, dirs := range byFamily {
		slices.SortStableFunc(dirs, func(a, b string) int {
			return strings.Count(filepath.Base(a), "-") - strings.Count(filepath.Base(b), "-")
		})
	}
	return byFamily
}

// widestGrid returns the first of some grids that a layout takes for a model, or why it takes none.
func widestGrid(t *testing.T, twin, layout string) (o moeckpt.ConvertOptions, err error) {
	key := [2]string{twin, layout}
	if known, found := widestGrids[key]; found {
		return known.options, known.err
	}
	for _, grid := range []layouts.Grid{{TP: 2, PP: 2, EP: 2}, {TP: 2, PP: 2, EP: 2, ETP: 1}, {TP: 2, PP: 2}, {}} {
		o = to(layout, grid)
		dry := o
		dry.DryRun = true
		if _, _, err = tryConvert(t, twin, dry); err == nil {
			break
		}
	}
	widestGrids[key] = gridOrRefusal{o, err}
	return o, err
}

// widestGrids keeps the answers, by model and layout, since two tests ask for the same hundreds.
var widestGrids = map[[2]string]gridOrRefusal{}

type gridOrRefusal struct {
	options moeckpt.ConvertOptions
	err     error
}

// unusedByLongCat matches the matrices that transformers keeps for the fixture's zero experts.
var unusedByLongCat = regexp.MustCompile(`\.experts\.(8|9|10|11)\.`)

// refusedVariants lists the models that a layout cannot hold though it holds their family.
var refusedVariants = map[string]string{"deepseek_v3-yarn-noqrank/mindspeed": "no query rank"}

// Every layout is tried with every family. A new one of either is tested by registering it.
func TestConformance(t *testing.T) {
	byFamily := twins(t)
	for _, family := range builtinFamilies {
		if len(byFamily[family.Name]) == 0 {
			t.Errorf("no fixture is of the family %s", family.Name)
		}
		for _, layout := range builtinLayouts {
			for i, twin := range byFamily[family.Name] {
				o, err := widestGrid(t, twin, layout.Name())
				if err != nil && i == 0 {
					break // TestTableOfFamilies pins which families a layout refuses.
				}
				name := filepath.Base(twin) + "/" + layout.Name()
				if reason, refused := refusedVariants[name]; refused {
					must.Fail(t, err, reason)
					continue
				}
				t.Run(name, func(t *testing.T) {
					t.Parallel()
					conform(t, twin, o)
				})
			}
		}
	}
}

func conform(t *testing.T, twin string, o moeckpt.ConvertOptions) {
	out := convert(t, twin, o)
	wantVerified(t, twin, out, moeckpt.VerifyOptions{Expect: filepath.Join(twin, "expected.safetensors")})
	if checked := must.Get(moeckpt.Check(t.Context(), out, nil)); len(checked.Problems)+len(checked.Unlisted) > 0 {
		t.Errorf("%+v", checked)
	}
	if found := must.Get(moeckpt.Inspect(t.Context(), out, moeckpt.OpenOptions{})); found.Layout != o.To && (o.To != "hf-fused" || found.Architecture.Experts > 0) {
		t.Errorf("detected as %s", found.Layout)
	}

	back := convert(t, out, to("hf", layouts.Grid{}))
	wantVerified(t, twin, back, moeckpt.VerifyOptions{Checks: tensorsOnly})
	// Training layouts hold selection biases, and nanotron its routers, in F32. Their values were just compared.
	wantSameWeights(t, twin, back, func(name string) bool {
		return strings.HasSuffix(name, "e_score_correction_bias") || o.To == "nanotron" && strings.HasSuffix(name, "mlp.gate.weight") ||
			strings.Contains(twin, "longcat") && unusedByLongCat.MatchString(name)
	})
	want, got := config(t, twin), config(t, back)
	if _, announced := want["num_nextn_predict_layers"]; !announced { // a config that does not count its MTP layers is made to
		delete(got, "num_nextn_predict_layers")
	}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Errorf("the config changed: %s", diff)
	}

	o.Jobs = 5
	if diff := cmp.Diff(tree(t, out), tree(t, convert(t, twin, o))); diff != "" {
		t.Errorf("a second run with other threads wrote other bytes: %.300s", diff)
	}
}

func TestTableOfFamilies(t *testing.T) {
	table, rule := "| Family |", "|---|"
	for _, layout := range builtinLayouts {
		table, rule = table+" `"+layout.Name()+"` |", rule+"---|"
	}
	table += "\n" + rule + "\n"
	byFamily := twins(t)
	for _, family := range builtinFamilies {
		table += fmt.Sprintf("| `%s` |", family.Name)
		for _, layout := range builtinLayouts {
			if _, err := widestGrid(t, byFamily[family.Name][0], layout.Name()); err == nil {
				table += " yes |"
			} else {
				table += " no |"
			}
		}
		table += "\n"
	}
	const path = "docs/layouts.md"
	page := string(must.Get(os.ReadFile(path)))
	old := regexp.MustCompile(`(?m)^\| Family \|.*\n(\|.*\n)*`).FindString(page)
	if *update {
		must.OK(t, os.WriteFile(path, []byte(strings.Replace(page, old, table, 1)), 0o666))
	} else if old != table {
		t.Errorf("%s is out of date; run go test ./internal/endtoend -run TableOfFamilies -update\n%s", path, cmp.Diff(old, table))
	}
}
