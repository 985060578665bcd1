package lora

import (
	"fmt"
	"math"
	"regexp"
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/internal/pyjson"
)

// peftConfig is adapter_config.json.
type peftConfig struct {
	settings      *pyjson.Object
	rank, alpha   float64
	ranks, alphas []pattern
	// version is zeros before 0.18, which was the first to record it.
	version [3]int
}

type pattern struct {
	*regexp.Regexp
	value float64
}

// number returns a JSON value as a number, or NaN if it is none.
func number(value any) float64 {
	switch v := pyjson.ToGo(value).(type) {
	case int:
		return float64(v)
	case float64:
		return v
	}
	return math.NaN()
}

func isFinite(x float64) bool { return !math.IsNaN(x) && !math.IsInf(x, 0) }

func parsePeftConfig(data []byte) (c *peftConfig, err error) {
	c = &peftConfig{}
	if c.settings, err = pyjson.Parse(data); err != nil {
		return nil, err
	}
	if kind := c.text("peft_type"); kind != "LORA" {
		return nil, fmt.Errorf("peft_type is %q, which is not supported; want \"LORA\"", kind)
	}
	rank, alpha := c.settings.Value("r"), c.settings.Value("lora_alpha")
	c.rank, c.alpha = number(rank), number(alpha)
	if !isFinite(c.rank) || !isFinite(c.alpha) || c.rank < 1 || c.rank >= math.MaxInt32 {
		return nil, fmt.Errorf("r is %s and lora_alpha %s; want numbers", pyjson.Show(rank), pyjson.Show(alpha))
	}
	_, _ = fmt.Sscanf(c.text("peft_version"), "%d.%d.%d", &c.version[0], &c.version[1], &c.version[2]) // It may be absent.
	if c.ranks, err = c.patterns("rank_pattern"); err == nil {
		c.alphas, err = c.patterns("alpha_pattern")
	}
	return c, err
}

func (c *peftConfig) text(key string) string {
	text, _ := c.settings.Value(key).(string)
	return text
}

// isSet reports whether a key has a value that Python takes for true.
func (c *peftConfig) isSet(key string) bool {
	switch v := c.settings.Value(key).(type) {
	case []any:
		return len(v) > 0
	case *pyjson.Object:
		return len(v.Keys()) > 0
	default:
		return v != nil && v != false
	}
}

// patterns match the whole of a name, or all that follows one of its dots.
func (c *peftConfig) patterns(key string) (patterns []pattern, err error) {
	members := c.settings.Child(key)
	for _, text := range members.Keys() {
		p := pattern{value: number(members.Value(text))}
		if p.Regexp, err = regexp.Compile(`^(?:.*\.)?(?:` + text + `)$`); err != nil {
			return nil, fmt.Errorf("%s: %w", key, err)
		} else if !isFinite(p.value) {
			return nil, fmt.Errorf("%s: %q is %s; want a number", key, text, pyjson.Show(members.Value(text)))
		}
		patterns = append(patterns, p)
	}
	return patterns, nil
}

// variants change what a merge must do, each in a way of its own.
var variants = []string{
	"lora_bias", "trainable_token_indices", "layer_replication", "alora_invocation_tokens", "fan_in_fan_out",
	"use_qalora", "use_bdlora", "arrow_config", "kasa_config", "monteclora_config", "lora_ga_config",
}

func (c *peftConfig) unsupported() error {
	if i := slices.IndexFunc(variants, c.isSet); i >= 0 {
		return fmt.Errorf("%s is set, which moeckpt cannot merge; use merge_and_unload in peft", variants[i])
	}
	method := c.text("init_lora_weights")
	for _, altering := range []string{"pissa", "olora", "corda", "loftq", "lora_ga"} {
		if strings.HasPrefix(strings.ToLower(method), altering) {
			return fmt.Errorf("init_lora_weights is %q, so the adapter was trained on an altered base; have peft convert it to plain LoRA, or merge it there", method)
		}
	}
	return nil
}

func (c *peftConfig) features() (features []string) {
	for _, key := range []string{"use_rslora", "use_dora", "rank_pattern", "alpha_pattern", "target_parameters", "modules_to_save"} {
		if c.isSet(key) {
			features = append(features, key)
		}
	}
	return features
}

// targets reports whether target_parameters names a parameter.
func (c *peftConfig) targets(parameter string) bool {
	listed, _ := c.settings.Value("target_parameters").([]any)
	return slices.ContainsFunc(listed, func(target any) bool { return strings.HasSuffix("."+parameter, fmt.Sprint(".", target)) })
}

// scale returns what multiplies the product of a module's factors, which have some rank.
func (c *peftConfig) scale(module string, rank int) (float32, error) {
	ranks, alphas := matching(c.ranks, module, c.rank), matching(c.alphas, module, c.alpha)
	// Saving sorts the patterns, so a later one may have won in training. That leaves the alpha in doubt too.
	if r := float64(rank); ranks[0] != r && (!slices.Contains(ranks, r) || slices.Min(alphas) != slices.Max(alphas)) {
		return 0, fmt.Errorf("%s has factors of rank %d, but %s gives it %v", module, rank, PeftConfigFile, ranks[0])
	}
	if c.isSet("use_rslora") {
		return float32(alphas[0] / math.Sqrt(float64(rank))), nil
	}
	return float32(alphas[0] / float64(rank)), nil
}

// matching returns the values of the patterns that match a name, in order, or else otherwise.
func matching(patterns []pattern, name string, otherwise float64) (values []float64) {
	for _, p := range patterns {
		if p.MatchString(name) {
			values = append(values, p.value)
		}
	}
	if values == nil {
		return []float64{otherwise}
	}
	return values
}

// swapsStacks reports whether this version's B·A is [in, out] for stacked experts that the model holds as
// [E, out, in] or, if interleaved, as gpt-oss does.
func (c *peftConfig) swapsStacks(interleaved bool) bool {
	if interleaved {
		return c.version == [3]int{0, 19, 0}
	}
	return slices.Compare(c.version[:], []int{0, 19, 1}) < 0
}
