package rules

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/moeckpt/moeckpt/model"
)

// params gives quantities their values: from --set, else the rule file's default, else the key of
// the same name in the model's config.
type params struct {
	set, defaults map[string]int
	config        *model.Config
	used          map[string]int // what value has returned
}

// newParams reads the rule file's parameters from set, and returns the names that are not among them.
func (l *Layout) newParams(set map[string]string, config *model.Config) (p *params, others []string, err error) {
	p = &params{set: map[string]int{}, defaults: l.defaults, config: config, used: map[string]int{}}
	for _, name := range slices.Sorted(maps.Keys(set)) {
		if _, declared := l.defaults[name]; !declared {
			others = append(others, name)
		} else if p.set[name], err = parseNumber(set[name], 1); err != nil {
			return nil, nil, fmt.Errorf("--set %s: %w", name, err)
		}
	}
	return p, others, nil
}

func (p *params) lookup(q quantity) (int, error) {
	for _, value := range []int{q.number, p.set[q.param], p.defaults[q.param]} {
		if value > 0 {
			return value, nil
		}
	}
	if value, ok := p.inConfig(q.param); ok {
		return value, nil
	}
	return 0, fmt.Errorf("%[1]s is not known; give --set %[1]s=N, or a config that has it with --config", q.param)
}

func (p *params) inConfig(name string) (int, bool) {
	if p.config == nil {
		return 0, false
	}
	entry, _ := p.config.Get(name)
	value, ok := entry.(int)
	return value, ok && value > 0 && value <= maxNumber
}

// value returns 0 for a quantity that was left out.
func (p *params) value(q quantity) (value int, err error) {
	if q.param == "" {
		return q.number, nil
	}
	if p.used[q.param] == 0 {
		p.used[q.param], err = p.lookup(q)
	}
	return p.used[q.param], err
}

// ratio returns proportions in their lowest terms; nil is a single part.
func (p *params) ratio(quantities []quantity) ([]int, error) {
	if quantities == nil {
		return []int{1}, nil
	}
	ratio, common := make([]int, len(quantities)), 0
	for i, q := range quantities {
		var err error
		if ratio[i], err = p.value(q); err != nil {
			return nil, err
		}
		for rest := ratio[i]; rest > 0; {
			common, rest = rest, common%rest
		}
	}
	for i := range ratio {
		ratio[i] /= common
	}
	return ratio, nil
}

// settings returns the values that were used, as --set would give them.
func (p *params) settings() map[string]string {
	if len(p.used) == 0 {
		return nil
	}
	set := map[string]string{}
	for name, value := range p.used {
		set[name] = strconv.Itoa(value)
	}
	return set
}

// divide cuts a length in a ratio.
func divide(length int, ratio []int) ([]int, error) {
	total := 0
	for _, share := range ratio {
		total += share
	}
	if length%total != 0 {
		return nil, fmt.Errorf("a length of %d cannot be divided in the ratio %v", length, ratio)
	}
	lengths := make([]int, len(ratio))
	for i, share := range ratio {
		lengths[i] = length / total * share
	}
	return lengths, nil
}

// describe lists the values that were used, to end a message.
func (p *params) describe() string {
	var text strings.Builder
	for _, name := range slices.Sorted(maps.Keys(p.used)) {
		fmt.Fprintf(&text, " with --set %s=%d", name, p.used[name])
	}
	return text.String()
}
