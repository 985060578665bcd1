package nanotron

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/moeckpt/moeckpt/layouts"
)

// version is a checkpoint format's number together with its style of file names. The number alone
// does not tell the style: 1.2 had both.
type version struct {
	number  string
	doubled bool
}

var versions = []version{{"1.2", true}, {"1.3", true}, {"1.4", false}, {"1.5", false}}

// defaultVersion is the oldest format that has the model and undoubled file names: nanotron refuses a format newer than its own.
func defaultVersion(c *modelConfig) version {
	if c.Llamoe.Is {
		return version{number: "1.4"}
	}
	return version{number: "1.5"}
}

func chooseVersion(c *modelConfig, named string, otherwise version) (version, error) {
	i := slices.IndexFunc(versions, func(v version) bool { return v.number == named })
	switch {
	case named == "":
		return otherwise, nil
	case i < 0:
		return otherwise, fmt.Errorf("--nanotron-version %q is unknown; valid: 1.2 1.3 1.4 1.5", named)
	case versions[i].doubled && c.Qwen.Is:
		return otherwise, fmt.Errorf("--nanotron-version %s: no nanotron that has Qwen2-MoE finds files with that version's names; valid: 1.4 1.5", named)
	}
	return versions[i], nil
}

func chooseRope(c *modelConfig, interleaved *bool) error {
	if c.Qwen.Is {
		c.Qwen.Interleaved = cmp.Or(interleaved, new(false))
	} else if interleaved != nil && !*interleaved {
		return errors.New("--rope-interleaved=false: llamoe's RoPE is always interleaved")
	}
	return nil
}

func dialect(c *modelConfig, v version, vocabMultiple int) layouts.Dialect {
	return layouts.Dialect{NanotronVersion: v.number, RopeInterleaved: new(c.interleaved()), VocabMultiple: vocabMultiple}
}
