from gotl_models.lab.cost import sample_cost


def test_the_congested_link_of_the_cost_benchmark_refuses_most_samples():
    cost = sample_cost("value", congested=True, loops=500, seconds=0.5)
    assert 0 < cost.admitted_share < 0.5
    assert cost.sample_us > 0 and cost.json_us > 0
