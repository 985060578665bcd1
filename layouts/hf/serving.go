package hf

import (
	"fmt"
	"io"
	"maps"
	"regexp"
	"slices"
	"strings"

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

var (
	quantiserFiles = []string{
		"hf_quant_config.json", "quant_config.json", "quantize_config.json", "quantization_config.json",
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

// fp8Warnings says where vLLM would refuse block FP8, or transformers misread it with no error.
func fp8Warnings(m *model.Model, names model.Names) (warnings []string) {
	q, _ := m.Quantisation() // Placements reports the error
	if q.Method != model.FP8 || m.Spec == nil {
		return nil
	}
	if widths := raggedWidths(m, q.Block[0]); len(widths) > 0 {
		warnings = append(warnings, fmt.Sprintf("FP8 blocks of %d rows do not divide %s; vLLM refuses such a model at any TP",
			q.Block[0], strings.Join(widths, ", ")))
	}
	switch names.Experts {
	case model.PerExpert:
		return warnings
	case model.Fused:
		warnings = append(warnings, "without a GPU, transformers 5.17 loads fused FP8 experts but ignores their scales; it reads one tensor for each expert correctly")
	default:
		warnings = append(warnings, "transformers 5.17 has no FP8 form for this family's experts, and ignores their scales; check that your engine reads gate_up_proj_scale_inv")
	}
	if slices.ContainsFunc(m.Spec.Layers, func(layer model.Layer) bool { return layer.MoE.Width%q.Block[0] != 0 }) {
		warnings = append(warnings, fmt.Sprintf(
			"FP8 blocks of %d rows do not divide the expert width, so the scales of gate_up_proj start afresh at its up rows; few engines expect that", q.Block[0]))
	}
	return warnings
}

// raggedWidths names the quantised MLPs whose gate and up, once joined, would share a block of rows.
func raggedWidths(m *model.Model, block int) []string {
	widths := map[string]bool{}
	for layer := range len(m.Spec.Layers) + len(m.Spec.MTP) {
		for role, kind := range map[model.Role]string{model.DenseUp: "dense", model.SharedUp: "shared", model.Up: "expert"} {
			up := model.Param{Role: role, Layer: layer, State: model.Codes}
			if codes := m.Values[up.String()]; codes != nil && codes.Shape()[0]%block != 0 {
				widths[fmt.Sprintf("the %s width %d", kind, codes.Shape()[0])] = true
			}
		}
	}
	return slices.Sorted(maps.Keys(widths))
}
