package nanotron

import (
	"cmp"
	"maps"

	"github.com/moeckpt/moeckpt/layouts"
	"github.com/moeckpt/moeckpt/model"
)

// tokenKeys are the settings outside the Spec that nanotron and Hugging Face share. pad_token_id is
// not among them: nanotron hands it to each tensor rank's slice of the embedding, where it may not fit.
var tokenKeys = []string{"bos_token_id", "eos_token_id"}

// copyOtherSettings gives c the settings that the Spec does not hold: from the nanotron checkpoint that is
// being converted, or else from the published config. Either may be nil.
func copyOtherSettings(c *modelConfig, source *settings, published *model.Config) {
	// Even with no dense layer, nanotron uses intermediate_size to assign layers to pipeline stages.
	var intermediate int
	// moe_config is written in full, so that it equals what nanotron saves after parsing it.
	routing := document{"router_aux_loss_coef": 0.01, "token_dispatcher_type": "alltoall"}
	switch {
	case source != nil:
		from := source.model
		intermediate, c.Other, c.Activation = from.Intermediate, from.Other, from.Activation
		if from.Qwen.MoE != nil {
			maps.Copy(routing, from.Qwen.MoE.Other)
		}
	case published != nil:
		c.Other = document{}
		for _, key := range tokenKeys {
			if id, ok := firstInt(published, key); ok {
				c.Other[key] = id
			}
		}
		if weight, _ := published.Get("router_aux_loss_coef"); weight != nil {
			routing["router_aux_loss_coef"] = weight
		}
		intermediate, _ = firstInt(published, "intermediate_size")
	}
	if moe := c.Qwen.MoE; moe != nil {
		moe.Other = routing
		c.Intermediate = cmp.Or(c.Intermediate, intermediate, min(moe.TopK*moe.Width+moe.SharedWidth, maxWidth))
	}
}

// firstInt returns the number under a key, or the first of a list of them.
func firstInt(config *model.Config, key string) (int, bool) {
	value, _ := config.Get(key)
	if list, ok := value.([]any); ok && len(list) > 0 {
		value = list[0]
	}
	return wholeNumber(value)
}

// wholeNumber takes 1.0 for 1, as Python does.
func wholeNumber(value any) (int, bool) {
	if x, ok := value.(float64); ok && x == float64(int32(x)) {
		return int(x), true
	}
	n, ok := value.(int)
	return n, ok
}

// publishedConfig returns a Hugging Face config with c's token ids. It returns nil if the hints have a
// config, which has more keys, or if no family describes spec.
func publishedConfig(spec *model.Spec, c *modelConfig, hints layouts.Hints) *model.Config {
	if hints.Config != nil {
		return nil
	}
	config, err := model.ConfigFor(spec, nil)
	if err != nil {
		return nil
	}
	doc, err := parseDocument(config.Bytes())
	if err != nil {
		return nil
	}
	doc["intermediate_size"] = c.Intermediate
	for _, key := range tokenKeys {
		if id, ok := wholeNumber(c.Other[key]); ok {
			doc[key] = id
		}
	}
	text, err := formatJSON(doc)
	if err != nil {
		return nil
	}
	config, _ = model.ParseConfig(text)
	return config
}
