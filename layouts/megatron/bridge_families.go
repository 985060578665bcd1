package megatron

import (
	"maps"
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/model"
)

// A bridgeFamily is what Megatron-Bridge does for a family beyond its settings.
type bridgeFamily struct {
	// provider is the class that builds the model, and layerSpec the function that builds its layers. Both
	// lie under bridgeModels, and are empty if the architecture decides.
	provider, layerSpec string
	// activation is that of a family with neither of the usual two.
	activation string
	// numbered says that Bridge lists which layers have experts, and so numbers them even if all are alike.
	numbered bool
	tower    *tower
	// configClass begins the names of transformers' classes for the config's sections.
	configClass string
	// mropeSection is the default of a family whose positions have three axes.
	mropeSection []int
	// headKey is a second key that the provider has for the width of a head.
	headKey string
	// readOnly says why it is not written, if it is not.
	readOnly string
}

const bridgeModels = "megatron.bridge.models."

// bridgeFamilies has the families that Bridge 0.7 imports and exports.
var bridgeFamilies = map[string]bridgeFamily{
	"llama": {}, "qwen2": {}, "qwen3": {}, "qwen3_moe": {}, "gpt_oss": {}, "qwen3_next": {}, "qwen3_5_text": {}, "qwen3_5_moe_text": {},
	"deepseek_v2": {numbered: true}, "deepseek_v3": {numbered: true}, "glm_moe_dsa": {numbered: true},
	"glm4_moe": {numbered: true}, "glm4_moe_lite": {numbered: true}, "hy_v3": {numbered: true},
	"olmoe":      {layerSpec: "olmoe.olmoe_provider.olmoe_layer_spec"},
	"minimax_m2": {layerSpec: "minimax_m2.minimax_m2_provider.minimax_m2_layer_spec"},
	"exaone_moe": {
		provider:  "exaone.exaone_moe.exaone_moe_provider.ExaoneMoeModelProvider",
		layerSpec: "exaone.exaone_moe.exaone_moe_provider.build_exaone_moe_layer_spec", numbered: true,
	},
	"mimo_v2_flash": {
		provider:  "mimo_v2_flash.mimo_v2_flash_provider.MiMoV2FlashModelProvider",
		layerSpec: "mimo_v2_flash.modeling_mimo_v2_flash.mimo_v2_flash_layer_spec",
	},
	"nemotron_h":   {readOnly: ownProvider},
	"deepseek_v4":  {readOnly: ownProvider},
	"ernie4_5_moe": {readOnly: "Megatron-Bridge computes another function for this family, with a fixed RoPE base and a sigmoid router"},
	"qwen3_vl_moe": {
		provider: "qwen_vl.qwen3_vl_provider.Qwen3VLMoEModelProvider", tower: qwenTower, mropeSection: []int{24, 20, 20},
		configClass: "qwen3_vl_moe.configuration_qwen3_vl_moe.Qwen3VLMoe", headKey: "head_dim",
	},
	"qwen3_5": {
		provider: "qwen_vl.qwen35_vl_provider.Qwen35VLModelProvider", tower: qwenTower, mropeSection: []int{11, 11, 10},
		configClass: "qwen3_5.configuration_qwen3_5.Qwen3_5",
	},
	"qwen3_5_moe": {
		provider: "qwen_vl.qwen35_vl_provider.Qwen35VLMoEModelProvider", tower: qwenTower, mropeSection: []int{11, 11, 10},
		configClass: "qwen3_5_moe.configuration_qwen3_5_moe.Qwen3_5Moe",
	},
	"glm4v_moe": {
		provider: "glm_vl.glm_45v_provider.GLM45VModelProvider", tower: glmTower, numbered: true, mropeSection: []int{8, 12, 12},
		configClass: "glm4v_moe.configuration_glm4v_moe.Glm4vMoe",
	},
	"kimi_k25": {
		provider: "kimi_vl.kimi_k25_vl_provider.KimiK25VLModelProvider", tower: kimiTower, numbered: true,
		configClass: "kimi_k25.configuration_kimi_k25.Kimi_K25",
	},
	"gemma4": {
		provider: "gemma_vl.gemma4_vl_provider.Gemma4VLModelProvider", tower: gemmaTower,
		configClass: "gemma4.configuration_gemma4.Gemma4", activation: "megatron.core.activations.fast_gelu",
	},
}

const ownProvider = "Megatron-Bridge builds this family with a provider whose settings moeckpt does not write"

// bridgeFamilyOf finds the family by the provider that saved it, or else by its config. Either may be nil.
func bridgeFamilyOf(run *runConfig, config *model.Config) (family bridgeFamily, name string) {
	if run == nil {
		if config != nil {
			name = config.Family()
		}
		return bridgeFamilies[name], name
	}
	name, _ = run.provider["_target_"].(string)
	for _, family := range bridgeFamilies {
		// Releases move the classes between modules.
		if family.provider != "" && lastWord(family.provider) == lastWord(name) {
			return family, name
		}
	}
	return family, name
}

func lastWord(dotted string) string { return dotted[strings.LastIndex(dotted, ".")+1:] }

func familiesWithTowers() []string {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(bridgeFamilies)), func(name string) bool { return bridgeFamilies[name].tower == nil })
}
