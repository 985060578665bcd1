// Package device chooses the CPU or a GPU for verification.
package device

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/moeckpt/moeckpt/internal/crash"
	"github.com/moeckpt/moeckpt/kernels"
	"github.com/moeckpt/moeckpt/kernels/cpu"
	"github.com/moeckpt/moeckpt/kernels/cuda"
	"github.com/moeckpt/moeckpt/verify"
)

// Choice is what --device says.
type Choice struct {
	name, kind string
	index      int
}

// Parse reads what --device says.
func Parse(name string) (Choice, error) {
	kind, number, numbered := strings.Cut(strings.ToLower(name), ":")
	index, err := strconv.Atoi(number)
	if numbered && (kind != "cuda" || err != nil || index < 0) || !slices.Contains([]string{"", "auto", "cpu", "cuda"}, kind) {
		return Choice{}, fmt.Errorf("--device %s: valid: auto cpu cuda cuda:N", name)
	}
	return Choice{name, kind, index}, nil
}

// Started is a device that is being opened in the background, since a GPU takes a quarter of a second.
type Started struct {
	// Wait returns the device.
	Wait func() (kernels.Device, error)
	// MayFail says that a GPU was asked for by name, so that the CPU will not stand in for it.
	MayFail bool
}

// Start opens the device in the background, and calls failed if it cannot.
func (d Choice) Start(jobs int, failed func()) Started {
	s := Started{sync.OnceValues(func() (kernels.Device, error) { return d.open(jobs) }), d.kind == "cuda"}
	go func() {
		defer crash.Catch()
		if _, err := s.Wait(); err != nil {
			failed()
		}
	}()
	return s
}

// Close releases the device, if there is one.
func (s Started) Close() {
	if opened, err := s.Wait(); err == nil {
		opened.Close()
	}
}

// open falls back to the CPU only for "auto".
func (d Choice) open(jobs int) (kernels.Device, error) {
	if d.kind == "cpu" {
		return cpu.New(jobs), nil
	}
	gpu, err := cuda.Open(d.index)
	switch {
	case err == nil:
		return gpu, nil
	case d.kind == "cuda":
		return nil, fmt.Errorf("--device %s: %w; --device cpu needs no GPU", d.name, err)
	case errors.Is(err, cuda.ErrNoGPU):
		return cpu.New(jobs), nil
	}
	return fallback{cpu.New(jobs), err}, nil
}

// fallback is the CPU in place of a GPU that cannot be used.
type fallback struct {
	*cpu.Device
	reason error
}

// WarnOfFallback says why a forward pass did not run on the GPU.
func (s Started) WarnOfFallback(report *verify.Report) {
	opened, _ := s.Wait()
	if f, ok := opened.(fallback); ok && report != nil && report.Forward != nil {
		report.Warnings = append(report.Warnings, fmt.Sprintf("the GPU cannot be used, so the CPU was: %v", f.reason))
	}
}
