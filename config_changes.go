package moeckpt

import (
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/model"
)

// warnOfConfig names the settings that nothing here understands, and those of the given or kept config
// that the checkpoint overrules.
func (c *Checkpoint) warnOfConfig() {
	if c.baseConfig == nil {
		return
	}
	c.Warnings = append(c.Warnings, c.baseConfig.Warnings()...)
	if c.Model.Config == nil || c.Model.Config == c.baseConfig {
		return
	}
	if changes := changedKeys(c.baseConfig, c.Model.Config); len(changes) > 0 {
		c.warnf("the checkpoint overrules %s: %s", c.configPath, strings.Join(changes, "; "))
	}
}

func changedKeys(from, to *model.Config) (changes []string) {
	before, after := flatKeys(from), flatKeys(to)
	all := maps.Clone(before)
	maps.Copy(all, after)
	for _, key := range slices.Sorted(maps.Keys(all)) {
		was, is := before[key], after[key]
		switch {
		case was == is:
		case was == "":
			changes = append(changes, fmt.Sprintf("%s is set to %.60s", key, is))
		case is == "":
			changes = append(changes, key+" is left out")
		default:
			changes = append(changes, fmt.Sprintf("%s is %.60s, not %.60s", key, is, was))
		}
	}
	return changes
}

// flatKeys returns the JSON of each value that is not null, under a path such as "rope_scaling.factor".
func flatKeys(config *model.Config) map[string]string {
	flat := map[string]string{}
	var add func(key string, value any)
	add = func(key string, value any) {
		if nested, ok := value.(map[string]any); ok {
			for inner, value := range nested {
				add(key+"."+inner, value)
			}
		} else if text, err := json.Marshal(value); err == nil && value != nil {
			flat[key] = string(text)
		}
	}
	for key, value := range config.All() {
		add(key, value)
	}
	const tied = "tie_word_embeddings" // A multimodal config may keep it outside the language model's keys.
	value, _ := config.Get(tied)
	add(tied, value)
	return flat
}
