package optim

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/formats/pickle"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/args"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/cond"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/disk"
)

const maxGroups = 256

// A group is the settings of a parameter group, less those that depend on the grid.
type group map[string]any

// identityKeys are those by which Megatron matches a saved group with one of its own.
var identityKeys = []string{"wd_mult", "lr_mult", "is_decoupled_lr", "max_lr", "min_lr", "start_wd", "end_wd", "optimizer"}

// derivedKeys are those that Megatron works out again.
var derivedKeys = []string{"lr", "weight_decay", "default_config"}

func (g group) number(key string) float64 {
	number, _ := pickle.AsFloat(g[key])
	return number
}

func (g group) identity() (text string) {
	for _, key := range identityKeys {
		text += asText(g[key]) + ";"
	}
	return text
}

// resumedSettings returns the settings that a resumed run takes from the group.
func (g group) resumedSettings() map[string]string {
	settings := map[string]string{}
	for key, value := range g {
		if !slices.Contains(derivedKeys, key) {
			settings[key] = asText(value)
		}
	}
	return settings
}

func parseGroup(saved any) (group, error) {
	a := args.New("", saved)
	for _, key := range []string{"params", "step", "is_expert_parallel"} {
		delete(a.Values, key)
	}
	g := group(a.Plain())
	for _, key := range slices.Sorted(maps.Keys(a.Values)) {
		if _, kept := g[key]; !kept && !slices.Contains(derivedKeys, key) {
			return nil, fmt.Errorf("a parameter group's %.60q is an object, which moeckpt cannot carry", key)
		}
	}
	if len(items(g["betas"])) != 2 || g["wd_mult"] == nil {
		return nil, errors.New("a parameter group lacks betas or wd_mult, so it is not one of Megatron's Adam")
	}
	return g, nil
}

// addGroups takes in the groups of one link on one rank. Links differ only in which of them they have.
func (r *Run) addGroups(saved any) error {
	if n := len(items(saved)); n == 0 || n+len(r.groups) > maxGroups {
		return fmt.Errorf("the optimizer has %d parameter groups; want 1 to %d in all", n, maxGroups)
	}
	for _, one := range items(saved) {
		g, err := parseGroup(one)
		if err != nil {
			return err
		}
		if err := r.addStep(get(one, "step")); err != nil {
			return err
		}
		switch i := slices.IndexFunc(r.groups, func(other group) bool { return other.identity() == g.identity() }); {
		case i < 0:
			r.groups = append(r.groups, g)
		case !maps.Equal(r.groups[i].resumedSettings(), g.resumedSettings()):
			return fmt.Errorf("two parameter groups that Megatron takes for one have different settings: %v and %v", r.groups[i].resumedSettings(), g.resumedSettings())
		}
	}
	// The plain optimizer goes by position, and this is its order from release 0.16 on.
	slices.SortStableFunc(r.groups, func(a, b group) int {
		return cmp.Or(cmp.Compare(b.number("wd_mult"), a.number("wd_mult")), cond.Pick(r.classOf(a).decoupled, 1, 0)-cond.Pick(r.classOf(b).decoupled, 1, 0))
	})
	return nil
}

// A class is what Megatron's own rules sort parameters into groups by.
type class struct{ decays, decoupled bool }

func (r *Run) classOf(g group) class {
	// From release 0.16 on only the rate shows that a group is the decoupled one.
	rate := r.args["decoupled_lr"]
	return class{g.number("wd_mult") != 0, g["is_decoupled_lr"] == true || rate != nil && asText(rate) == asText(g["max_lr"])}
}

// members returns the parameters that belong to a group, in its order.
func (r *Run) members(g group, chunks [][]parameter) []parameter {
	want, normsDecay := r.classOf(g), r.args["apply_wd_to_qk_layernorm"] == true || r.args["no_weight_decay_cond_type"] != nil
	return slices.DeleteFunc(slices.Concat(chunks...), func(p parameter) bool {
		decays := len(p.Expr.Shape()) > 1 && !strings.HasSuffix(p.Name, ".bias") ||
			normsDecay && (strings.Contains(p.Name, "q_layernorm.") || strings.Contains(p.Name, "k_layernorm."))
		return want != class{decays, r.args["decoupled_lr"] != nil && (p.Name == disk.EmbeddingName || p.Name == disk.HeadName)}
	})
}

// hasCustomGroups reports whether the run sorted its parameters by rules of its own, which no checkpoint records.
func (r *Run) hasCustomGroups() bool {
	classes := map[class]bool{}
	for _, g := range r.groups {
		classes[r.classOf(g)] = true
	}
	return len(classes) < len(r.groups)
}

var errCustomGroups = errors.New("the run has parameter groups of its own making, and the plain optimizer's state does not say which parameter is in which")

// groupsOf returns the groups of a link. Custom ones go to both, since the distributed optimizer ignores those that it does not need.
func (r *Run) groupsOf(link int, expertBiases bool) []group {
	if link == 0 || r.hasCustomGroups() {
		return r.groups
	}
	return slices.DeleteFunc(slices.Clone(r.groups), func(g group) bool {
		return r.classOf(g).decoupled || !r.classOf(g).decays && !expertBiases
	})
}

// pickled returns a group as a link saves it.
func (r *Run) pickled(g group, link int) *pickle.Dict {
	defaults := map[string]any{"default_config": !r.classOf(g).decoupled}
	return sortedDict(args.Merged(defaults, g, map[string]any{"is_expert_parallel": link == 1, "step": r.step}))
}
