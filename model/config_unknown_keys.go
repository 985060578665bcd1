package model

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/internal/lists"
	"github.com/moeckpt/moeckpt/internal/pyjson"
)

// A key of a config is mapped (the family ties it to the Spec), refused (the family requires one value),
// harmless (listed here, or by the family), or unknown.

// harmlessKeys never change what a model computes from its weights.
var harmlessKeys = strings.Fields(`
	architectures auto_map model_type transformers_version name_or_path dtype torch_dtype tokenizer_class custom_pipelines
	quantization_config compression_config expert_dtype transformers_weights unsloth_version unsloth_fixed

	attn_implementation experts_implementation use_cache cache_implementation pretraining_tp ep_size chunk_size_feed_forward
	return_dict output_attentions output_hidden_states output_router_logits torchscript use_bfloat16 gradient_checkpointing
	tf_legacy_loss use_flash_attention keys_to_ignore_at_inference

	initializer_range attention_dropout hidden_dropout classifier_dropout router_aux_loss_coef router_jitter_noise
	aux_loss_alpha seq_aux loss_type

	id2label label2id num_labels problem_type finetuning_task task_specific_params prefix

	max_length min_length max_new_tokens do_sample early_stopping num_beams num_beam_groups diversity_penalty temperature
	top_p typical_p repetition_penalty length_penalty no_repeat_ngram_size encoder_no_repeat_ngram_size bad_words_ids
	num_return_sequences output_scores return_dict_in_generate remove_invalid_values exponential_decay_length_penalty
	suppress_tokens begin_suppress_tokens`)

// harmlessPattern matches transformers' private keys, token ids and parallel plans.
var harmlessPattern = regexp.MustCompile(`^_|_token_(id|index)$|^base_model_\w+_plan$`)

func isHarmless(key string) bool {
	return slices.Contains(harmlessKeys, key) || harmlessPattern.MatchString(key)
}

// Harmless declares keys that the family's configs may have, and that change nothing in its models.
func (k *Keys) Harmless(keys ...string) {
	for _, key := range keys {
		k.object.Get(key)
	}
}

// Warnings names the settings that are switched on but mean nothing to the config's family. Code that
// came with the model may obey them, and no other layout would. A config of an unknown family has none.
func (c *Config) Warnings() []string {
	unknown := c.unknownSettings()
	if len(unknown) == 0 {
		return nil
	}
	return []string{fmt.Sprintf("the config has settings that are not known for %s, so they are neither converted nor verified: %s",
		c.Family(), strings.Join(unknown, ", "))}
}

// UnknownKeys returns the keys that Warnings names.
func (c *Config) UnknownKeys() []string {
	return lists.Convert(c.unknownSettings(), keyOf)
}

func keyOf(setting string) string { return strings.Fields(setting)[0] }

// unknownSettings returns each as its key and its value.
func (c *Config) unknownSettings() []string {
	family, err := c.family()
	if err != nil {
		return nil
	}
	unknown, err := family.unknownSettings(c)
	if err != nil {
		return nil
	}
	return unknown
}

// unknownSettings also says why the family refuses the config, if it does.
func (f *Family) unknownSettings(c *Config) ([]string, error) {
	watched := c.edit()
	ropeKey, rope := f.keys(watched, reading).ropeObject()
	watched.text().Watch()
	watched.text().Get("top_k") // Here it is generation's. Only a family that we do not know may mean its router's.
	rope.Watch()
	_, err := f.read(watched)
	return append(unasked("", watched.text()), unasked(ropeKey+".", rope)...), err
}

func unasked(prefix string, settings *pyjson.Object) (unknown []string) {
	for _, key := range settings.Keys() {
		asked, value := settings.Asked(key), settings.Value(key)
		off := slices.Contains([]string{"null", "false", "0", "0.0", `""`, "[]", "{}"}, pyjson.Show(value))
		if !off && !asked && !isHarmless(key) {
			unknown = append(unknown, prefix+key+" "+pyjson.Show(value))
		}
	}
	return unknown
}
