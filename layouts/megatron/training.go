package megatron

import (
	"fmt"
	"math"
	"regexp"
	"strings"

	"github.com/moeckpt/moeckpt/formats/pickle"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/args"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/blocks"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/cond"
)

// trainingSettings are those that a Spec does not hold, but without which a run trains differently.
var trainingSettings = []struct {
	key string
	// configKey is Hugging Face's name for the setting, if it has one.
	configKey string
	// standard is Megatron's default, which needs no flag.
	standard any
}{
	{"hidden_dropout", "hidden_dropout", nil},
	{"attention_dropout", "attention_dropout", nil},
	{"mtp_loss_scaling_factor", "", 0.1},
	{"moe_input_jitter_eps", "router_jitter_noise", 0.0},
	{auxLossKey, "router_aux_loss_coef", 0.0},
	{"moe_z_loss_coeff", "", 0.0},
	{blocks.BalancingKey, "", "aux_loss"},
	{"moe_router_dtype", "", nil},
	{biasRateKey, "", 1e-3},
	{"dsa_indexer_loss_coeff", "", nil},
	{"moe_expert_capacity_factor", "", nil},
	{"moe_token_drop_policy", "", "probs"},
}

const (
	auxLossKey  = "moe_aux_loss_coeff"
	biasRateKey = "moe_router_bias_update_rate"
)

func init() {
	for _, setting := range trainingSettings {
		args.Map(setting.key)
	}
}

// configKeys returns the training settings that are on, under their Hugging Face keys.
func configKeys(a *args.Args) map[string]float64 {
	keys := map[string]float64{}
	for _, setting := range trainingSettings {
		if number, ok := amount(a.Values[setting.key]); ok && number > 0 && setting.configKey != "" {
			keys[setting.configKey] = number
		}
	}
	return keys
}

// amount returns a finite number that is not negative.
func amount(value any) (float64, bool) {
	number, ok := pickle.AsFloat(value)
	return number, ok && number >= 0 && !math.IsInf(number, 0)
}

var plainWord = regexp.MustCompile(`^\w{1,60}$`)

// flagWords spells a number, a word or a short list of them. It returns "" for anything else.
func flagWords(value any) string {
	items, isList := pickle.AsSlice(value)
	if !isList || len(items) > 8 {
		items = []any{value}
	}
	var words []string
	for _, item := range items {
		word, _ := item.(string)
		if _, isAmount := amount(item); !isAmount && !plainWord.MatchString(word) {
			return ""
		}
		words = append(words, fmt.Sprint(item))
	}
	return strings.Join(words, " ")
}

// configAmount returns the first of the keys that the model's config has a number for.
func (p *plan) configAmount(keys ...string) (key string, number float64) {
	for _, key := range keys {
		if p.model.Config != nil {
			value, _ := p.model.Config.Get(key)
			if number, ok := amount(value); ok {
				return key, number
			}
		}
	}
	return "", 0
}

// describeTraining takes each training setting from the source's args, or else as transformers has it.
func (p *plan) describeTraining() {
	s, source := &p.settings, p.recorded
	// Megatron's dropout is 0.1 unless told otherwise.
	values := map[string]any{"hidden_dropout": 0.0, "attention_dropout": 0.0}
	// transformers computes the logits of a router with a selection bias in float32.
	if _, recorded := source["moe_router_dtype"]; !recorded && p.arch.MoE.Router.SelectionBias {
		values["moe_router_dtype"] = "fp32"
	}
	for _, setting := range trainingSettings {
		key, value := setting.key, source[setting.key]
		// A config's auxiliary loss is off unless a trainer asks for it, so it gets a comment instead.
		if found, number := p.configAmount(setting.configKey); flagWords(value) == "" && found != "" && key != auxLossKey {
			value = number
		} else if flagWords(value) == "" {
			value = values[key]
		}
		words := flagWords(value)
		if words == "" || words == blocks.SoftmaxTopK || s.Values[key] != nil || p.arch.MoE.Experts == 0 && strings.HasPrefix(key, "moe_") {
			continue
		}
		if s.Record(key, value); words != flagWords(setting.standard) {
			s.Flags = append(s.Flags, args.FlagName(key)+" "+words)
		}
	}
}

// trainingComments say where Megatron's defaults decide, because the source does not.
func (p *plan) trainingComments() []string {
	if p.arch.MoE.Experts == 0 {
		return nil
	}
	said := p.settings.Values
	auxLoss := "Megatron trains with no auxiliary loss unless given --moe-aux-loss-coeff."
	if key, number := p.configAmount("router_aux_loss_coef", "aux_loss_alpha"); key != "" {
		auxLoss += fmt.Sprintf(" The config has %s %v.", key, number)
	}
	return cond.Texts(
		cond.Text(said[auxLossKey] == nil, auxLoss),
		cond.Text(said["moe_router_dtype"] == nil, "The router computes in the weights' precision. With many experts, --moe-router-dtype fp32 is steadier."),
		cond.Text(said[biasRateKey] == nil && p.arch.MoE.Router.SelectionBias,
			"Each step moves the router's selection bias by 1e-3. --moe-router-bias-update-rate 0 keeps it fixed, as transformers does."),
	)
}

var counterKey = regexp.MustCompile(`^(consumed_\w+|skipped_\w+_samples|(curr_)?iteration|num_floating_point_operations_so_far)$`)

// resetCounters makes the run start at its first sample. Megatron resumes these from args even in a release.
func (p *plan) resetCounters() {
	for key := range p.inherited {
		if counterKey.MatchString(key) {
			p.settings.Record(key, 0)
		}
	}
}
