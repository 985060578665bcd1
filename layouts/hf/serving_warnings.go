package hf

import (
	"fmt"
	"io"
	"maps"
	"regexp"
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/internal/schemes"
	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/model"
)

// This file says what a server would lack or misread in an output.

var tokenizerFile = regexp.MustCompile(`^(tokenizer.*|vocab\..*|tekken\.json|.*\.model|.*\.tiktoken)$`)

// exportWarnings names what a model from a training layout needs before it can generate text.
func exportWarnings(config *model.Config, assets []layouts.Asset) []string {
	var lacks []string
	if !slices.ContainsFunc(assets, func(a layouts.Asset) bool { return tokenizerFile.MatchString(a.Path) }) {
		lacks = append(lacks, "no tokenizer")
	}
	if !hasEOS(config) && !slices.ContainsFunc(assets, givesEOS) {
		lacks = append(lacks, "no eos_token_id")
	}
	if lacks == nil {
		return nil
	}
	return []string{fmt.Sprintf("the export has %s, which serving needs; give --config the directory of the original Hugging Face model",
		strings.Join(lacks, " and "))}
}

func hasEOS(config *model.Config) bool {
	id, _ := config.Get("eos_token_id")
	return id != nil
}

func givesEOS(asset layouts.Asset) bool {
	if asset.Path != "generation_config.json" {
		return false
	}
	config, err := model.ParseConfig(startOf(asset))
	return err == nil && hasEOS(config)
}

// startOf returns as much of an asset as a file of settings could have. Copying it reports read errors.
func startOf(asset layouts.Asset) []byte {
	data, _ := io.ReadAll(io.NewSectionReader(asset.File, 0, min(asset.File.Size(), 1<<20)))
	return data
}

// ModelOptFile repeats ModelOpt's quantization_config.
const ModelOptFile = "hf_quant_config.json"

var (
	quantiserFiles = []string{
		ModelOptFile, "quant_config.json", "quantize_config.json", "quantization_config.json",
		"quant_model_description.json", "quant_log.csv", "angelslim_config.json",
	}
	quantiserRecipe = regexp.MustCompile(`(Quantization|GPTQ|AWQ|AutoRound)Modifier`)
)

// DescribesQuantisation reports whether an asset was left by a quantiser, and so is true only of the
// weights that it came with. Servers read some of these files, and prefer them to the config.
func DescribesQuantisation(asset layouts.Asset) bool {
	return slices.Contains(quantiserFiles, asset.Path) || asset.Path == "recipe.yaml" && quantiserRecipe.Match(startOf(asset))
}

// fusedWarning says who cannot load hf-fused, given the form in which the family is published.
func fusedWarning(published model.ExpertForm) string {
	if published == model.Transposed || published == model.Interleaved {
		return "transformers cannot load this family with its experts as [E, 2I, H], and SGLang may not; to serve the model, convert --to hf"
	}
	return "SGLang's loaders, such as Qwen3-MoE's, skip fused experts with no error and serve them unloaded; to serve the model, convert --to hf"
}

// quantisationWarnings says where vLLM would refuse quantised MLPs, or transformers misread them with no error.
func quantisationWarnings(m *model.Model, form model.ExpertForm) (warnings []string) {
	if m.Spec == nil {
		return nil
	}
	var experts schemes.Scheme
	ragged := map[string]bool{} // where gate and up, once joined, would share a block of rows
	for layer := range len(m.Spec.Layers) + len(m.Spec.MTP) {
		for role, kind := range map[model.Role]string{model.DenseUp: "dense", model.SharedUp: "shared", model.Up: "expert"} {
			up := model.Param{Role: role, Layer: layer}
			scheme, _ := m.Scheme(up)                         // Placements reports the error
			if scheme == nil || scheme == (schemes.MXFP4{}) { // gpt-oss's own form
				continue
			}
			shape := m.Spec.Shape(up)
			if rows := schemes.Tile(scheme, shape)[0]; shape[0]%rows != 0 && !schemes.Packed(scheme) {
				warning := fmt.Sprintf("%v blocks of %d rows do not divide the %s width %d; vLLM refuses such a model at any TP", scheme, rows, kind, shape[0])
				if role == model.Up && form != model.PerExpert {
					warning += ", and few engines expect the scales of gate_up_proj to start afresh at its up rows"
				}
				ragged[warning] = true
			}
			if role == model.Up {
				experts = scheme
			}
		}
	}
	warnings = slices.Sorted(maps.Keys(ragged))
	switch {
	case experts == nil || form == model.PerExpert:
		return warnings
	case schemes.Packed(experts):
		return append(warnings, fmt.Sprintf("no library defines %v for stacked experts; check that your engine reads %s", experts, experts.Parts()[1].Name(gateUpName)))
	case form == model.Fused:
		return append(warnings, fmt.Sprintf(
			"without a GPU, transformers 5.17 loads fused %v experts but ignores their scales; it reads one tensor for each expert correctly", experts))
	}
	return append(warnings, fmt.Sprintf("transformers 5.17 has no %v form for this family's experts, and ignores their scales; check that your engine reads %s",
		experts, experts.Parts()[1].Name(gateUpName)))
}
