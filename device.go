package moeckpt

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/kernels/cpu"
	"github.com/moeckpt/moeckpt/kernels/cuda"
)

// deviceChoice is what --device says.
type deviceChoice struct {
	name, kind string
	index      int
}

func parseDevice(name string) (deviceChoice, error) {
	kind, number, numbered := strings.Cut(strings.ToLower(name), ":")
	index, err := strconv.Atoi(number)
	if numbered && (kind != "cuda" || err != nil || index < 0) || !slices.Contains([]string{"", "auto", "cpu", "cuda"}, kind) {
		return deviceChoice{}, fmt.Errorf("--device %s: valid: auto cpu cuda cuda:N", name)
	}
	return deviceChoice{name, kind, index}, nil
}

func (d deviceChoice) open(jobs int) (kernels.Device, error) {
	if d.kind == "cpu" {
		return cpu.New(jobs), nil
	}
	gpu, err := cuda.Open(d.index)
	switch {
	case err == nil:
		return gpu, nil
	case d.kind == "cuda":
		return nil, fmt.Errorf("--device %s: %w; --device cpu needs no GPU", d.name, err)
	}
	return cpu.New(jobs), nil
}
